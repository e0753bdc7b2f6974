"""One node of a TrainJob: `python -m cdnet.training_job.node PLAN`, under Trainer's `PET_*` variables.

Every node fetches the packs. The first also keeps the checkpoints and stores the encoder.
"""

import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.pretrain import launch
from cdnet.pretrain.job import Preempted, Progress, TrainingEvent
from cdnet.pretrain.signals import catching_sigterm
from cdnet.pretrain.worker import REFUSED
from cdnet.training_job import heartbeat
from cdnet.training_job.training import Training
from cdnet.wording import count

GRACE_SECONDS = 120.0
"""How long an abandoned node has to write its checkpoint."""


def main(plan: str) -> int:
    # A container's first process ignores a signal that it has no handler for. This one is the first process only if
    # the runtime lacks `shareProcessNamespace`.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(Preempted.STATUS))
    warnings.showwarning = lambda message, *_, **__: _report(TrainingEvent(warning=str(message)))
    try:
        run = Run.open(unquote(plan), lambda _: None)
        threading.Thread(target=_stop_when_abandoned, args=(run,), daemon=True).start()
        _train(Training(run))
    except Refusal as refusal:
        _report(TrainingEvent(refusal=str(refusal)))
        return REFUSED
    except launch.RanksFailed as failure:
        print(failure, flush=True)
        return 1
    return 0


def _train(training: Training) -> None:
    print(f"Opening {count(len(training.packs), 'pack')}.", flush=True)
    _ = training.local_packs  # fetched while a signal still ends this process at once
    with catching_sigterm() as terminated:  # so that a signal does not interrupt the last checkpoint's upload
        train = partial(launch.pretrain_as_node, terminated=terminated)
        if os.environ["PET_NODE_RANK"] == "0":
            training.store_encoder(train, _report_progress)
        else:
            with tempfile.TemporaryDirectory() as unused:
                training.train(train, Path(unused), Path(unused), _report_progress)


def _stop_when_abandoned(run: Run) -> None:
    heartbeat.wait_for_silence(run)
    print("No task waits for this job any longer, so it stops.", flush=True)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)  # a rank that waits for a lost node cannot write one
    os._exit(Preempted.STATUS)


def _report_progress(progress: Progress) -> None:
    _report(TrainingEvent(progress=progress))


def _report(event: TrainingEvent) -> None:
    """Writes the event to the pod's log, where the launching task reads it."""
    print(event.as_line(), end="", flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
