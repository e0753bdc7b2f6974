"""The detail stream (equation 2), on the fastest path that its device has."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cdnet import compute
from cdnet.models import gpu
from cdnet.models.layers import Block

SUB_TOKENS = 16
"""The detail tokens under one context token."""
DETAIL_WIDTH = 24
DETAIL_HEADS = 4


def detail_stream(tokens: Tensor, blocks: Sequence[Block]) -> Iterator[Tensor]:
    """Yields the tokens (cells, 16, 24) after each block in turn."""
    if gpu.is_fast(tokens) and _kernels_work(tokens.device):
        from cdnet.models.detail_fused import fused_stream

        yield from fused_stream(tokens, blocks)
        return
    tokens = tokens.to(blocks[0].norm1.weight.dtype)
    for block in blocks:
        tokens = block(tokens)
        yield tokens


def _kernels_work(device: torch.device) -> bool:
    problem = _kernel_problem(device)
    if problem:
        compute.fall_back(f"CD-Net runs more slowly, because its fused GPU kernels do not work here: {problem}")
    return not problem


@functools.cache
def _kernel_problem(device: torch.device) -> str | None:
    """Checks the kernels once against PyTorch's block, since a miscompiled kernel raises no error."""
    try:
        from cdnet.models.detail_fused import check_kernels

        check_kernels(device)
    except Exception as error:  # Triton, its compiler and the driver each have errors of their own.
        return str(error) or type(error).__name__
    return None
