"""One node of a TrainJob: `python -m cdnet.training_job.node PLAN`, under Trainer's `PET_*` variables.

Every node fetches the packs. The first also keeps the checkpoints and stores the encoder.
The nodes of a Slurm job train in the same way, with `train_as_node`.
"""

import os
import signal
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from cdnet.errors import Refusal
from cdnet.executors import heartbeat
from cdnet.graph.run import Run
from cdnet.pretrain import launch
from cdnet.pretrain.job import Preempted, Progress, TrainingEvent
from cdnet.pretrain.signals import catching_sigterm
from cdnet.pretrain.worker import REFUSED
from cdnet.store.outputs import Output
from cdnet.training_job.training import OnProgress, Training
from cdnet.wording import count


def main(plan: str) -> int:
    # A container's first process ignores a signal that it has no handler for. This one is the first process only if
    # the runtime lacks `shareProcessNamespace`.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(Preempted.STATUS))
    warnings.showwarning = lambda message, *_, **__: _report(TrainingEvent(warning=str(message)))
    try:
        run = Run.open(unquote(plan), lambda _: None)
        heartbeat.stop_when_abandoned(run)
        train_as_node(Training(run), _report_progress)
    except Refusal as refusal:
        _report(TrainingEvent(refusal=str(refusal)))
        return REFUSED
    except launch.RanksFailed as failure:
        print(failure, flush=True)
        return 1
    return 0


def train_as_node(training: Training, on_progress: OnProgress) -> Output | None:
    """Trains together with the other nodes. Only the first returns the encoder."""
    print(f"Opening {count(len(training.packs), 'pack')}.", flush=True)
    _ = training.local_packs  # fetched while a signal still ends this process at once
    with catching_sigterm() as terminated:  # so that a signal does not interrupt the last checkpoint's upload
        train = partial(launch.pretrain_as_node, terminated=terminated)
        if os.environ["PET_NODE_RANK"] == "0":
            return training.store_encoder(train, on_progress)
        with tempfile.TemporaryDirectory() as unused:
            training.train(train, Path(unused), Path(unused), on_progress)
    return None


def _report_progress(progress: Progress) -> None:
    _report(TrainingEvent(progress=progress))


def _report(event: TrainingEvent) -> None:
    """Writes the event to the pod's log, where the launching task reads it."""
    print(event.as_line(), end="", flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
