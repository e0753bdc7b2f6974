"""Two operations that torch's CPU defaults do slowly on AMD cores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_TILES_A_SHAPE = 32


def times_bag(weights: Tensor, bag: Tensor) -> Tensor:
    """`weights`, (R, F), times the transpose of `bag`, (N, F), which gets no gradient."""
    return _OneDnnProduct.apply(weights, bag) if _ONEDNN and bag.is_cpu else weights @ bag.T


def tanh_(x: Tensor) -> Tensor:
    return _TanhBySigmoid.apply(x) if x.is_cpu else x.tanh_()


class _OneDnnProduct(torch.autograd.Function):
    """Twice as fast as the default BLAS. oneDNN compiles a kernel for each shape, so bags are padded to fewer."""

    @staticmethod
    def forward(context: Any, weights: Tensor, bag: Tensor) -> Tensor:
        context.bag = F.pad(bag, (0, 0, 0, -len(bag) % _TILES_A_SHAPE))
        return _onednn(weights, context.bag)[:, : len(bag)]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _onednn(F.pad(gradient, (0, len(context.bag) - gradient.shape[1])), context.bag.T), None


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`."""
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.contiguous(), None, "none", [], "")


class _TanhBySigmoid(torch.autograd.Function):
    """torch's tanh takes ten times as long as its sigmoid."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.mark_dirty(x)
        context.save_for_backward(x.mul_(2).sigmoid_().mul_(2).sub_(1))
        return x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)
