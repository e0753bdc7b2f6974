"""When the GPU's fast path applies: bfloat16 products, compiled blocks and the fused detail kernels."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

LOW = torch.bfloat16


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def autocast(device: torch.device) -> torch.autocast:
    """bfloat16 on Ampere and later GPUs; float32 on older ones and on the CPU."""
    return torch.autocast(device.type, LOW, enabled=has_bfloat16(device), cache_enabled=False)


@functools.cache
def can_compile(device: torch.device) -> bool:
    if not has_bfloat16(device):
        return False
    try:
        compile_function(lambda x: 2 * x + 1)(torch.ones(8, device=device))
    except Exception as error:  # Triton, or the C compiler or Python headers that it needs, may be missing
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"The GPU runs at a fraction of its speed, because torch.compile fails: {reason}", stacklevel=1)
        return False
    return True


def is_fast(x: Tensor) -> bool:
    """A caller that has not asked for bfloat16 autocast, or that compiles the model itself, gets plain PyTorch."""
    kind = x.device.type
    if torch.compiler.is_compiling() or not torch.is_autocast_enabled(kind):
        return False
    return torch.get_autocast_dtype(kind) == LOW and can_compile(x.device)


def compile_function(function: Function) -> Function:
    return cast(Function, torch.compile(function, dynamic=False))


def compiled_when_fast(function: Function) -> Function:
    """Decorate a function whose first argument is a tensor."""
    compiled = functools.cache(lambda: compile_function(function))

    @functools.wraps(function)
    def call(x: Tensor, *args: Any) -> Any:
        if not is_fast(x):
            return function(x, *args)
        # One function serves teacher and student, large and local views, and more than one batch size. Past the
        # limit, which is 8 by default, PyTorch would stop compiling.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        torch._dynamo.config.optimize_ddp = False  # these graphs are already smaller than DDP's buckets
        return compiled()(x, *args)

    return cast(Function, call)
