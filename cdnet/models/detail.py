"""The detail stream (equation 2), on the fastest path that its device has."""

import functools
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cdnet.models import gpu
from cdnet.models.layers import Block

SUB_TOKENS, DETAIL_WIDTH, DETAIL_HEADS = 16, 24, 4


def detail_stream(tokens: Tensor, blocks: Sequence[Block]) -> Iterator[Tensor]:
    """The tokens (cells, 16, 24) after each block in turn."""
    if gpu.is_fast(tokens) and _kernels_work(tokens.device):
        from cdnet.models.detail_fused import fused_stream

        yield from fused_stream(tokens, blocks)
        return
    tokens = tokens.to(blocks[0].norm1.weight.dtype)
    for block in blocks:
        tokens = block(tokens)
        yield tokens


@functools.cache
def _kernels_work(device: torch.device) -> bool:
    """Checked once against the plain block, since a kernel that a new Triton or GPU miscompiles raises nothing."""
    try:
        from cdnet.models.detail_fused import check_kernels

        check_kernels(device)
    except Exception as error:
        warnings.warn(f"The fused detail kernels do not work here, so the plain blocks run: {error}", stacklevel=1)
        return False
    return True
