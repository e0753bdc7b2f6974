"""Pre-training on this machine: in this process if one is enough, otherwise under torchrun."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.hardware import count_gpus, threads_within_cores
from cdnet.parallel import usable_cores
from cdnet.pretrain.job import Job, Preempted, Progress, TrainingEvent, TrainingOutcome
from cdnet.pretrain.signals import catching_sigterm

AS_NODE_VARIABLE = "CDNET_AS_NODE"
"""Is set where the pretrain stage itself runs on one of several nodes, as in a Slurm job."""

_ATTEMPTS = 3
_RENDEZVOUS_SECONDS = 7200
"""How long a node waits for the others, which may start later and take longer to fetch their packs."""


class RanksFailed(Exception):
    """A training process, on this node or another, crashed or was lost."""


def pretrain(
    packs: Sequence[Path],
    settings: PretrainSettings,
    *,
    checkpoints: Path,
    out: Path,
    on_progress: Callable[[Progress], None],
) -> TrainingOutcome:
    """Trains from the newest checkpoint, then writes the encoder and its health record into `out`.

    Raises `Refusal` if training diverges or collapses, and `Preempted` (a `SystemExit`) after SIGTERM.
    """
    job = Job(packs=list(packs), settings=settings, checkpoints=checkpoints, out=out)
    processes = settings.processes or min(count_gpus(), settings.batch_size)
    if processes > 1:
        return _supervise(job, processes, on_progress)

    from cdnet.pretrain.loop import train_in_this_process

    with threads_within_cores():
        return train_in_this_process(job, on_progress)


def pretrain_as_node(
    packs: Sequence[Path],
    settings: PretrainSettings,
    *,
    checkpoints: Path,
    out: Path,
    on_progress: Callable[[Progress], None],
    terminated: Callable[[], bool],
) -> TrainingOutcome:
    """Trains as one of the nodes that the `PET_*` variables describe. Only the first node uses the two folders.

    There is one attempt, since all nodes must start again together. torchrun writes to this process's output.
    The caller catches SIGTERM, and `terminated` says whether it has come.
    """
    job = Job(packs=list(packs), settings=settings, checkpoints=checkpoints, out=out)
    options = [f"--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}"]
    environment = _threads(int(os.environ["PET_NPROC_PER_NODE"])) | os.environ
    outcome = _torchrun(job, options, environment, None, on_progress, terminated)
    if outcome is None:
        raise RanksFailed("The training processes ended before their last step. Their output is above.")
    return outcome


def _supervise(job: Job, processes: int, on_progress: Callable[[Progress], None]) -> TrainingOutcome:
    """Trains in several local processes. When one is lost, all of them start again from the checkpoint."""
    options = ["--nnodes=1", f"--nproc-per-node={processes}"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = _threads(processes)
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    with tempfile.TemporaryFile() as log, catching_sigterm() as terminated:
        for _ in range(_ATTEMPTS):
            outcome = _torchrun(job, options, environment, log, on_progress, terminated)
            if outcome is not None:
                return outcome
        log.seek(0)
        ending = log.read().decode(errors="replace")[-6000:]
    raise Refusal(f"The training processes failed {_ATTEMPTS} times. The last attempt's log ends:\n{ending}")


def _torchrun(
    job: Job,
    options: list[str],
    environment: dict[str, str],
    log: IO[bytes] | None,
    on_progress: Callable[[Progress], None],
    terminated: Callable[[], bool],
) -> TrainingOutcome | None:
    """Runs the workers once and delivers their events. Returns None if they ended before the last step.

    The workers also end when this process closes their input, or dies.
    """
    outcome = None
    with tempfile.TemporaryDirectory(prefix="cdnet-pretrain-") as scratch:
        job_file = Path(scratch, "job.json")
        events_file = Path(scratch, "events")
        job_file.write_text(job.model_copy(update={"events": events_file}).model_dump_json(), encoding="utf-8")
        command = [sys.executable, "-m", "torch.distributed.run", *options, f"--log-dir={scratch}"]
        command += ["-m", "cdnet.pretrain.worker", str(job_file)]
        with (
            events_file.open("w+b") as events,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment) as process,
        ):
            partial_line = b""
            running = True
            told_to_stop = False
            while running:
                time.sleep(0.1)
                running = process.poll() is None
                if terminated() and not told_to_stop:
                    # Each worker writes an event before its first step. Until then there is nothing to save,
                    # and torchrun may be waiting for another node, during which it ignores SIGTERM.
                    has_begun = events_file.stat().st_size > 0
                    process.send_signal(signal.SIGTERM if has_begun else signal.SIGKILL)
                    told_to_stop = True
                *lines, partial_line = (partial_line + events.read()).split(b"\n")
                for event in map(TrainingEvent.model_validate_json, lines):
                    event.deliver(on_progress)
                    outcome = event.outcome or outcome
    if terminated():
        raise Preempted
    return outcome


def _threads(processes: int) -> dict[str, str]:
    """Returns the variable that divides this machine's cores among the processes."""
    return {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
