"""Faster CPU versions of two operations that torch does slowly on AMD cores with AVX-512.

They speed up large bags: the 864 × 384 rows of `python -m benchmarks.classifier`. Without AVX-512 they gain nothing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_PAD_TO_MULTIPLE = 32


def times_bag(weights: Tensor, bag: Tensor) -> Tensor:
    """Returns `weights @ bag.T` for `weights`, (R, F), and `bag`, (N, F). The bag gets no gradient."""
    return _OneDnnProduct.apply(weights, bag) if _ONEDNN and bag.is_cpu else weights @ bag.T


def tanh_(x: Tensor) -> Tensor:
    return _TanhBySigmoid.apply(x) if x.is_cpu else x.tanh_()


class _OneDnnProduct(torch.autograd.Function):
    """oneDNN compiles a kernel for each shape, so bags are padded to reduce the number of shapes."""

    @staticmethod
    def forward(context: Any, weights: Tensor, bag: Tensor) -> Tensor:
        context.bag = F.pad(bag, (0, 0, 0, -len(bag) % _PAD_TO_MULTIPLE))
        return _onednn(weights, context.bag)[:, : len(bag)]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _onednn(F.pad(gradient, (0, len(context.bag) - gradient.shape[1])), context.bag.T), None


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b.T`."""
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.contiguous(), None, "none", [], "")


class _TanhBySigmoid(torch.autograd.Function):
    """Computes tanh(x) as 2 sigmoid(2x) − 1, because torch's sigmoid is several times faster than its tanh."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.mark_dirty(x)
        context.save_for_backward(x.mul_(2).sigmoid_().mul_(2).sub_(1))
        return x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)
