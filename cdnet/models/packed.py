"""Convolutions on the CPU whose weights are packed once, in the layout that oneDNN's kernel reads."""

from functools import cache

import torch
from torch import Tensor

Pair = tuple[int, ...]
Geometry = tuple[Pair, Pair, Pair, int]
"""A convolution's padding, stride, dilation and number of groups."""

POINTWISE: Geometry = (0, 0), (1, 1), (1, 1), 1


class PackedConvolution:
    """A float32 convolution and an activation, which has oneDNN's name, as one operator.

    oneDNN chooses the weight's layout by the input's shape and the number of threads. Given another layout, it converts
    the weight on every call, which can take forty times as long as the convolution. So each layout in use is kept.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry, activation: str = "none") -> None:
        self._weight = weight
        self._bias = bias
        self._geometry = geometry
        self._activation = activation, (), "none" if activation == "gelu" else ""  # "none" asks for the exact GELU
        self._by_layout: dict[bytes, Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        layout = _layout(self._weight.shape, self._geometry, x.shape, torch.get_num_threads())
        if layout not in self._by_layout:
            self._by_layout[layout] = _pack(self._weight, self._geometry, x.shape)
        weight = self._by_layout[layout]
        return torch.ops.mkldnn._convolution_pointwise.default(
            x, weight, self._bias, *self._geometry, *self._activation
        )


@cache
def _layout(weight_shape: torch.Size, geometry: Geometry, input_shape: torch.Size, threads: int) -> bytes:
    """Returns oneDNN's description of the layout that it wants. It reads the number of threads from PyTorch itself."""
    packed = _pack(torch.empty(weight_shape), geometry, input_shape)
    return torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()


def _pack(weight: Tensor, geometry: Geometry, input_shape: torch.Size) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
