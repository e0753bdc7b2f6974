"""One rank of a training job: `torchrun -m cdnet.pretrain.worker JOB.json`.

torchrun takes its layout from its options, or from the `PET_*` variables that Kubeflow Trainer sets.
"""

import faulthandler
import os
import sys
import threading
import time
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from cdnet import compute
from cdnet.errors import Refusal
from cdnet.pretrain.job import Job, Progress, TrainingEvent, TrainingOutcome, UnreadablePack
from cdnet.startup import collect_garbage_seldom

REFUSED = 2
_STALL_SECONDS = 1800
"""How long GPUs may go without finishing a step. The first step includes compiling."""


def main(arguments: list[str]) -> int:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    collect_garbage_seldom()
    try:
        (path,) = arguments
        job = Job.model_validate_json(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        print(f"Usage: torchrun -m cdnet.pretrain.worker JOB.json. The job cannot be read: {error}", file=sys.stderr)
        return REFUSED
    recording: AbstractContextManager[object] = nullcontext()
    if job.events is not None:
        recording = compute.recording(lambda fact: _emit(job, TrainingEvent(fact=fact)))
        threading.Thread(target=_end_with_launcher, daemon=True).start()
        warnings.showwarning = partial(_forward_warning, job)
    try:
        with recording:
            outcome = _train(job)
        if outcome is not None:
            _emit(job, TrainingEvent(outcome=outcome))
    except Refusal as refusal:
        pack = refusal.path if isinstance(refusal, UnreadablePack) else None
        _emit(job, TrainingEvent(refusal=str(refusal), unreadable_pack=pack))
        return REFUSED
    return 0


def _train(job: Job) -> TrainingOutcome | None:
    """Trains as the rank that torchrun assigned. Only the first rank of each node returns the outcome."""
    import torch  # This takes seconds, so it comes after the threads that watch the parent have started.
    import torch.distributed as dist

    from cdnet.pretrain.loop import train
    from cdnet.pretrain.ranks import Ranks, local_device

    rank = int(os.environ.get("RANK", 0))
    count = int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = local_device(local_rank, on_this_node)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if count > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    def report(progress: Progress) -> None:
        if device.type == "cuda":
            # A hung GPU cannot be interrupted. Unless this timer is reset, the process prints its stack and exits.
            faulthandler.dump_traceback_later(_STALL_SECONDS, exit=True)
        _emit(job, TrainingEvent(progress=progress))

    outcome = train(job, Ranks(device, rank, count, on_this_node), report)
    if count > 1:
        dist.destroy_process_group()
    return outcome if local_rank == 0 else None


def _emit(job: Job, event: TrainingEvent) -> None:
    if job.events is None:
        print(event.as_line(), end="", flush=True)
    else:
        with job.events.open("ab", buffering=0) as file:
            file.write(event.as_line().encode())


def _forward_warning(job: Job, message: Warning | str, category: object, filename: str, *_: Any, **__: Any) -> None:
    """Sends cdnet's own warnings, such as that of a damaged checkpoint, to the launcher, which hides other output."""
    if category is UserWarning and Path(filename).is_relative_to(Path(__file__).parents[1]):
        _emit(job, TrainingEvent(warning=str(message)))


def _end_with_parent(parent: int) -> None:
    """Exits when torchrun dies. It starts workers in sessions of their own, so nothing else would end them."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _end_with_launcher() -> None:
    """Exits when the launcher closes this process's standard input, or dies."""
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
