"""The check that a model which was rewritten for speed still gives the original's features."""

from collections.abc import Callable

import torch
from torch import nn

from cdnet import compute
from cdnet.models.wrapped import pooled_output

_ROUNDING = 2e-5
"""The most by which float32 arithmetic in another order moves an output, relative to its length."""


@torch.no_grad()
def try_rewrite(
    rewrite: Callable[[nn.Module], nn.Module], model: nn.Module, side: int, problem: str
) -> nn.Module | None:
    """Returns the rewritten copy of the model if both agree on an image with this side. Otherwise it warns."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(1, side, side, 3, generator=generator).permute(0, 3, 1, 2)
    try:
        rewritten = rewrite(model)
        expected = pooled_output(model, probe)
        if (pooled_output(rewritten, probe) - expected).norm() <= _ROUNDING * expected.norm():
            return rewritten
        reason = "that changes its features"
    except Exception as error:  # Another library's code runs in a way that it may not expect, so it may raise anything.
        reason = f"{type(error).__name__}: {error}"
    compute.fall_back(f"The encoder runs more slowly, because {problem} ({reason}).")
    return None
