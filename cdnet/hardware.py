"""What PyTorch may use of this machine. It takes seconds to import, so each function imports it only when it must."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cdnet import compute
from cdnet.errors import Refusal
from cdnet.parallel import usable_cores

if TYPE_CHECKING:
    import torch

_DEVICE_FILES = Path("/dev")


def was_given_gpus() -> bool:
    """Returns whether this machine or container has an NVIDIA GPU that is not hidden, even one that cannot start."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # NVIDIA's device plugin names a pod's GPUs here, even if the container runtime then fails to mount them.
    is_named = os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "all", "none", "void")
    return is_named or any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def count_gpus() -> int:
    """Counts the GPUs that PyTorch can use. Refuses a pod whose GPUs cannot start, which would hold them for days."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if was_given_gpus():
        problem = f"CUDA cannot start: {_why_cuda_cannot_start()}."
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            raise Refusal(
                f"This pod was given a GPU, but {problem} The node's driver must support the CUDA version of "
                f"PyTorch {torch.__version__}. To work on the CPU, submit with --gpus 0."
            )
        compute.fall_back(f"This machine has a GPU, but the CPU does the work, because {problem}")
    return 0


def _why_cuda_cannot_start() -> str:
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the second.
        return " ".join(str(error).split()).rstrip(".")
    return "PyTorch finds no device"


def free_memory(device: torch.device | str) -> int:
    """Returns the bytes of a GPU's memory that no tensor holds. The driver counts PyTorch's cache as used."""
    import torch

    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def threads_within_cores() -> Iterator[None]:
    """Keeps PyTorch to the usable cores inside the block. By itself it starts a thread for each of the machine's."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(min(before, usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def note_work(device: torch.device, precision: torch.dtype) -> None:
    """Records that a network runs on this device, with matrix products in this precision."""
    import torch

    name = f"{torch.cuda.get_device_name(device)} ({device})" if device.type == "cuda" else device.type
    compute.note("devices", name)
    compute.note("precisions", str(precision).removeprefix("torch."))
