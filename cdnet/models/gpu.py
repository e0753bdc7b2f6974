"""When the GPU's fast path applies: bfloat16 products, compiled blocks and the fused detail kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from cdnet import compute

Function = TypeVar("Function", bound=Callable[..., Any])

FAST_DTYPE = torch.bfloat16


def has_float16(device: torch.device) -> bool:
    return device.type == "cuda"


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def training_precision(device: torch.device) -> torch.dtype:
    """Returns bfloat16 on Ampere and later GPUs, and float32 on older ones and on the CPU."""
    if has_bfloat16(device):
        return FAST_DTYPE
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        compute.fall_back(f"The {name} has no bfloat16, so a network that needs it runs in float32, which is slower.")
    return torch.float32


def autocast(device: torch.device, precision: torch.dtype | None = None) -> torch.autocast:
    """Returns a context in which matrix products run in this precision, which is by default that of training."""
    precision = precision or training_precision(device)
    if precision == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, precision, cache_enabled=False)


def can_compile(device: torch.device) -> bool:
    if not has_bfloat16(device):
        return False
    problem = _compile_problem(device)
    if problem:
        compute.fall_back(f"The GPU runs at a fraction of its speed, because torch.compile fails: {problem}")
    return not problem


@functools.cache
def _compile_problem(device: torch.device) -> str | None:
    try:
        compile_function(lambda x: 2 * x + 1)(torch.ones(8, device=device))
    except Exception as error:  # Triton, or the C compiler or Python headers that it needs, may be missing
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def is_fast(x: Tensor) -> bool:
    """Returns whether the fast path applies: under bfloat16 autocast, unless the caller compiles the model."""
    kind = x.device.type
    if torch.compiler.is_compiling() or not torch.is_autocast_enabled(kind):
        return False
    return torch.get_autocast_dtype(kind) == FAST_DTYPE and can_compile(x.device)


def compile_function(function: Function) -> Function:
    return cast(Function, torch.compile(function, dynamic=False))


def compiled_when_fast(function: Function) -> Function:
    """Decorates a function so that it runs compiled whenever `is_fast` holds for its first argument."""
    compiled = functools.cache(lambda: compile_function(function))

    @functools.wraps(function)
    def call(x: Tensor, *args: Any) -> Any:
        if not is_fast(x):
            return function(x, *args)
        # One function serves teacher and student, large and local views, and more than one batch size, and PyTorch
        # stops compiling after 8 variants by default. The graphs are already smaller than DDP's buckets.
        # The process may be a user's notebook, so the settings are put back. `config.patch` is too slow for each layer.
        config = torch._dynamo.config
        before = config.recompile_limit, config.optimize_ddp
        config.recompile_limit = max(64, config.recompile_limit)
        config.optimize_ddp = False
        try:
            return compiled()(x, *args)
        finally:
            config.recompile_limit, config.optimize_ddp = before

    return cast(Function, call)
