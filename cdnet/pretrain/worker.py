"""One rank of a training job: `torchrun -m cdnet.pretrain.worker JOB.json`.

torchrun takes its layout from its options, or from the `PET_*` variables that Kubeflow Trainer sets.
"""

import faulthandler
import os
import sys
import threading
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from cdnet import compute
from cdnet.errors import Refusal
from cdnet.pretrain.job import Job, Progress, TrainingEvent, TrainingOutcome

REFUSED = 2
_STALL_SECONDS = 1800
"""How long GPUs may go without finishing a step. The first step includes compiling."""


def main(arguments: list[str]) -> int:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        (path,) = arguments
        job = Job.model_validate_json(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        print(f"Usage: torchrun -m cdnet.pretrain.worker JOB.json. The job cannot be read: {error}", file=sys.stderr)
        return REFUSED
    if job.events is not None:
        threading.Thread(target=_end_with_launcher, daemon=True).start()
        warnings.showwarning = partial(_forward_warning, job)
    try:
        with compute.recording(lambda fact: _emit(job, TrainingEvent(fact=fact))) if job.events else nullcontext():
            outcome = _train(job)
        if outcome is not None:
            _emit(job, TrainingEvent(outcome=outcome))
    except Refusal as refusal:
        _emit(job, TrainingEvent(refusal=str(refusal)))
        return REFUSED
    return 0


def _train(job: Job) -> TrainingOutcome | None:
    """The outcome, on the first rank of each node."""
    import torch  # takes seconds, so it waits until the parent is watched
    import torch.distributed as dist

    from cdnet.pretrain.loop import train
    from cdnet.pretrain.ranks import Ranks, local_device

    rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = local_device(local_rank := int(os.environ.get("LOCAL_RANK", 0)), on_this_node)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if count > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    def report(progress: Progress) -> None:
        if device.type == "cuda":
            _end_unless_called_again()
        _emit(job, TrainingEvent(progress=progress))

    outcome = train(job, Ranks(device, rank, count, on_this_node), report)
    if count > 1:
        dist.destroy_process_group()
    return outcome if local_rank == 0 else None


def _end_unless_called_again() -> None:
    """A hung GPU cannot be interrupted. The process prints its stack and exits, to start again from its checkpoint."""
    faulthandler.dump_traceback_later(_STALL_SECONDS, exit=True)


def _emit(job: Job, event: TrainingEvent) -> None:
    if job.events is None:
        print(event.as_line(), end="", flush=True)
    else:
        with job.events.open("ab", buffering=0) as file:
            file.write(event.as_line().encode())


def _forward_warning(job: Job, message: Warning | str, category: object, filename: str, *_: Any, **__: Any) -> None:
    """The launcher keeps the workers' output to itself, but a user must hear of a damaged checkpoint, for one."""
    if category is UserWarning and Path(filename).is_relative_to(Path(__file__).parents[1]):
        _emit(job, TrainingEvent(warning=str(message)))


def _end_with_parent(parent: int) -> None:
    """torchrun starts workers in sessions of their own, so nothing else ends them if it is killed."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _end_with_launcher() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
