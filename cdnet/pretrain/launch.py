"""Pre-training on this machine: in this process if one is enough, otherwise under torchrun."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path

from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.parallel import usable_cores
from cdnet.pretrain.job import Event, Job, Outcome, Preempted, Progress
from cdnet.pretrain.signals import catching_sigterm

__all__ = ["Outcome", "Preempted", "Progress", "pretrain"]

_ATTEMPTS = 3


def pretrain(
    packs: Sequence[Path],
    settings: PretrainSettings,
    *,
    checkpoints: Path,
    out: Path,
    on_progress: Callable[[Progress], None],
) -> Outcome:
    """Train from the newest checkpoint, then write the encoder and its health record into `out`.

    Raises `Refusal` if training diverges or collapses, and `Preempted` (a `SystemExit`) after SIGTERM.
    """
    job = Job(packs=list(packs), settings=settings, checkpoints=checkpoints, out=out)
    processes = settings.processes or min(_count_gpus(), settings.batch_size)
    if processes > 1:
        return _supervise(job, processes, on_progress)

    from cdnet.pretrain.loop import train
    from cdnet.pretrain.ranks import Ranks, local_device

    return train(job, Ranks(local_device(0, 1)), on_progress)


def _count_gpus() -> int:
    from cdnet.pretrain.ranks import count_gpus

    return count_gpus()


def _supervise(job: Job, processes: int, on_progress: Callable[[Progress], None]) -> Outcome:
    """When a rank is lost, all ranks start again from the checkpoint."""
    with tempfile.TemporaryDirectory(prefix="cdnet-pretrain-") as scratch, catching_sigterm() as terminated:
        log = Path(scratch, "log")
        for _ in range(_ATTEMPTS):
            outcome = None
            with closing(_torchrun(job, processes, log, terminated)) as events:
                for event in events:
                    if event.refusal is not None:
                        raise Refusal(event.refusal)
                    if event.warning is not None:
                        warnings.warn(event.warning, stacklevel=1)
                    if event.progress is not None:
                        on_progress(event.progress)
                    outcome = event.outcome or outcome
            if terminated():
                raise Preempted
            if outcome is not None:
                return outcome
        ending = log.read_text(errors="replace")[-6000:]
    raise Refusal(f"The training processes failed {_ATTEMPTS} times. The last attempt's log ends:\n{ending}")


def _torchrun(job: Job, processes: int, log: Path, terminated: Callable[[], bool]) -> Generator[Event, None, None]:
    """Run the workers once and yield their events. They end when this process closes their input, or dies."""
    job_file, events_file = log.with_name("job.json"), log.with_name("events")
    job_file.write_text(job.model_copy(update={"events": events_file}).model_dump_json(), encoding="utf-8")
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [f"--log-dir={log.parent}", "-m", "cdnet.pretrain.worker", str(job_file)]
    with (
        events_file.open("w+b") as events,
        log.open("wb") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=_environment(processes)
        ) as run,
    ):
        unread, running, told_to_stop = b"", True, False
        while running:
            time.sleep(0.1)
            running = run.poll() is None
            if terminated() and not told_to_stop:
                run.terminate()
                told_to_stop = True
            *lines, unread = (unread + events.read()).split(b"\n")
            yield from map(Event.model_validate_json, lines)


def _environment(processes: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
    if sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return defaults | {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
