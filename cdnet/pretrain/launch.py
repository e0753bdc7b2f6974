"""Pre-training on this machine: in this process if one is enough, otherwise under torchrun."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO

from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.hardware import count_gpus
from cdnet.parallel import usable_cores
from cdnet.pretrain.job import Job, Preempted, Progress, TrainingEvent, TrainingOutcome
from cdnet.pretrain.signals import catching_sigterm

__all__ = ["Preempted", "Progress", "RanksFailed", "TrainingOutcome", "pretrain", "pretrain_as_node"]

_ATTEMPTS = 3
_GATHERING_SECONDS = 7200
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
    """Train from the newest checkpoint, then write the encoder and its health record into `out`.

    Raises `Refusal` if training diverges or collapses, and `Preempted` (a `SystemExit`) after SIGTERM.
    """
    job = Job(packs=list(packs), settings=settings, checkpoints=checkpoints, out=out)
    processes = settings.processes or min(count_gpus(), settings.batch_size)
    if processes > 1:
        return _supervise(job, processes, on_progress)

    from cdnet.pretrain.loop import train
    from cdnet.pretrain.ranks import Ranks, local_device

    return train(job, Ranks(local_device(0, 1)), on_progress)


def pretrain_as_node(
    packs: Sequence[Path],
    settings: PretrainSettings,
    *,
    checkpoints: Path,
    out: Path,
    on_progress: Callable[[Progress], None],
) -> TrainingOutcome:
    """The same, as one of the nodes that the `PET_*` variables describe. Only the first uses the two folders.

    There is one attempt, since all nodes must start again together. torchrun writes to this process's output.
    """
    job = Job(packs=list(packs), settings=settings, checkpoints=checkpoints, out=out)
    options = [f"--rdzv-conf=timeout={_GATHERING_SECONDS}"]
    environment = _threads(int(os.environ["PET_NPROC_PER_NODE"])) | os.environ
    with catching_sigterm() as terminated:
        if outcome := _follow(_torchrun(job, options, environment, None, terminated), on_progress, terminated):
            return outcome
    raise RanksFailed("The training processes ended before their last step.")


def _supervise(job: Job, processes: int, on_progress: Callable[[Progress], None]) -> TrainingOutcome:
    """When a rank is lost, all ranks start again from the checkpoint."""
    options = ["--nnodes=1", f"--nproc-per-node={processes}"]
    options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = _threads(processes)
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    with tempfile.TemporaryFile() as log, catching_sigterm() as terminated:
        for _ in range(_ATTEMPTS):
            if outcome := _follow(_torchrun(job, options, environment, log, terminated), on_progress, terminated):
                return outcome
        log.seek(0)
        ending = log.read().decode(errors="replace")[-6000:]
    raise Refusal(f"The training processes failed {_ATTEMPTS} times. The last attempt's log ends:\n{ending}")


def _follow(
    events: Generator[TrainingEvent, None, None],
    on_progress: Callable[[Progress], None],
    terminated: Callable[[], bool],
) -> TrainingOutcome | None:
    outcome = None
    with closing(events):
        for event in events:
            event.deliver(on_progress)
            outcome = event.outcome or outcome
    if terminated():
        raise Preempted
    return outcome


def _torchrun(
    job: Job, options: list[str], environment: dict[str, str], log: IO[bytes] | None, terminated: Callable[[], bool]
) -> Generator[TrainingEvent, None, None]:
    """Run the workers once and yield their events. They end when this process closes their input, or dies."""
    with tempfile.TemporaryDirectory(prefix="cdnet-pretrain-") as scratch:
        job_file, events_file = Path(scratch, "job.json"), Path(scratch, "events")
        job_file.write_text(job.model_copy(update={"events": events_file}).model_dump_json(), encoding="utf-8")
        command = [sys.executable, "-m", "torch.distributed.run", *options, f"--log-dir={scratch}"]
        command += ["-m", "cdnet.pretrain.worker", str(job_file)]
        with (
            events_file.open("w+b") as events,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment) as run,
        ):
            unread, running, told_to_stop = b"", True, False
            while running:
                time.sleep(0.1)
                running = run.poll() is None
                if terminated() and not told_to_stop:
                    run.terminate()
                    told_to_stop = True
                *lines, unread = (unread + events.read()).split(b"\n")
                yield from map(TrainingEvent.model_validate_json, lines)


def _threads(processes: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
