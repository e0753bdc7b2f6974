"""The CPU's fast path: oneDNN's operators, and a worker thread on each core with its own part of a batch."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cdnet.allocator import keep_freed_memory
from cdnet.parallel import usable_cores

HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_MAX_WORKERS = 8
"""More workers would wait for Python's global lock. With more cores, each worker gets several PyTorch threads."""
_SMALL_NETWORK_WEIGHTS = 5_000_000
"""Up to this many weights, a network's operators are too brief to be worth splitting among PyTorch's threads."""


def is_fast(x: Tensor) -> bool:
    """Returns whether oneDNN's operators apply: in eager float32 on the CPU, with no gradient wanted."""
    if not HAS_ONEDNN or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """Computes `F.linear`, then exact GELU if asked. On AMD cores oneDNN is up to twice as fast as the default BLAS."""
    activation, algorithm = ("gelu", "none") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], algorithm)


class FastLinear(TorchFunctionMode):
    """A context in which another library's calls of `F.linear` go to `linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and is_fast(args[0]) and _suits_onednn(*args):
            return linear(*args)
        return func(*args, **(kwargs or {}))


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """oneDNN does not broadcast a bias, and ignores a bias's strides without an error."""
    if x.ndim < 2 or weight.ndim < 2:
        return False
    return bias is None or (bias.is_contiguous() and bias.shape == weight.shape[:1])


class WorkerThreads:
    """A pool of threads, each of which runs a whole network on its own part of a batch.

    PyTorch's own threads synchronise after every operator, so all of them wait whenever a decoder delays one.
    """

    def __init__(self) -> None:
        keep_freed_memory()
        self._threads_before = torch.get_num_threads()
        cores = min(self._threads_before, usable_cores())
        torch.set_num_threads(cores)  # for the part of a batch that the calling thread runs
        cores_per_worker = math.ceil(cores / _MAX_WORKERS)
        self.count = math.ceil(cores / cores_per_worker)
        self._pool = ThreadPoolExecutor(self.count, "cdnet", torch.set_num_threads, (cores_per_worker,))

    def run(self, network: Callable[[Tensor], Tensor], batch: Tensor, weights: int) -> Tensor:
        """Runs a network with this many weights on the batch.

        If the batch does not divide evenly, a large network runs the remainder on PyTorch's threads, so no core idles.
        """
        remainder = len(batch) % self.count if weights > _SMALL_NETWORK_WEIGHTS else 0
        outputs: list[Tensor] = []
        if remainder < len(batch):
            outputs += self._pool.map(network, batch[: len(batch) - remainder].chunk(self.count))
        if remainder:
            outputs.append(network(batch[-remainder:]))
        return torch.cat(outputs)

    def close(self) -> None:
        self._pool.shutdown()
        torch.set_num_threads(self._threads_before)  # Otherwise new threads would inherit a worker's setting.
