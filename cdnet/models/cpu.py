"""When the CPU's fast path applies: oneDNN's operators, and a share of each batch for each core."""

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

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_MOST_LANES = 8
"""More would wait for Python's global lock, so further cores become threads of a lane."""
_FEW_WEIGHTS = 5_000_000
"""With no more, a network's operators are too brief to be worth sharing among threads."""


def is_fast(x: Tensor) -> bool:
    """True in eager float32 on the CPU with no gradient wanted, where oneDNN's operators can stand in."""
    if not _ONEDNN or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """`F.linear`, then exact GELU if asked. On AMD cores oneDNN is up to twice as fast as the default BLAS."""
    activation, algorithm = ("gelu", "none") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], algorithm)


class FastLinear(TorchFunctionMode):
    """Within it, another library's code gets `linear` for `F.linear`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and is_fast(args[0]) and _suits_onednn(*args):
            return linear(*args)
        return func(*args, **(kwargs or {}))


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """It does not broadcast a bias, and ignores its strides without an error."""
    return min(x.ndim, weight.ndim) > 1 and (bias is None or (bias.is_contiguous() and bias.shape == weight.shape[:1]))


class WorkerThreads:
    """Threads that each run a whole network on their share of a batch.

    PyTorch's own threads meet after every operator, where all wait for one that a decoder has pushed off its core.
    """

    def __init__(self) -> None:
        keep_freed_memory()
        self._threads = torch.get_num_threads()
        cores = min(self._threads, usable_cores())
        self.count = math.ceil(cores / (each := math.ceil(cores / _MOST_LANES)))
        self._pool = ThreadPoolExecutor(self.count, "cdnet", torch.set_num_threads, (each,))

    def run(self, network: Callable[[Tensor], Tensor], batch: Tensor, weights: int) -> Tensor:
        """A large network gets PyTorch's own threads for what cannot be dealt evenly, so that no core idles."""
        dealt = len(batch) - (len(batch) % self.count if weights > _FEW_WEIGHTS else 0)
        outputs = list(self._pool.map(network, batch[:dealt].chunk(self.count))) if dealt else []
        return torch.cat([*outputs, network(batch[dealt:])] if dealt < len(batch) else outputs)

    def close(self) -> None:
        self._pool.shutdown()
        torch.set_num_threads(self._threads)  # or threads that start later would inherit a lane's share
