"""What the kinds of slide classifier share. Each runs K classifiers at once on the same bag.

A classifier is one row of numbers, so that a subset of them is one gather and one Adam call.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.mil.products import times_bag

Layers = dict[str, Tensor]

_CPU_NUMBERS, _GPU_NUMBERS = 2**20, 2**27
_MOST_COPIED_TILES, _FEW_OUTPUTS = 128, 16


class Tiles:
    """A bag, (N, F), which classifier k of K reads as (bag − mean[k]) × gain[k].

    Either the bag or the weights can be standardised, with the same result. The smaller is.
    """

    def __init__(self, bag: Tensor, mean: Tensor, gain: Tensor) -> None:
        self._copies = (bag - mean[:, None]).mul_(gain[:, None]) if len(bag) <= _MOST_COPIED_TILES else None
        if self._copies is None:
            # Centred first, or features far from zero would lose their digits in the products.
            self._bag, self._mean, self._gain = bag - mean[0], (mean - mean[0])[:, None], gain[:, None]

    def linear(self, weight: Tensor, bias: Tensor) -> Tensor:
        """(K, N, outputs)."""
        if self._copies is not None:
            return torch.baddbmm(bias, self._copies, weight)
        weight = weight * self._gain.mT
        rows = weight.mT.flatten(0, 1)
        # A few outputs are not worth oneDNN's copies of the bag.
        products = times_bag(rows, self._bag) if weight.shape[2] > _FEW_OUTPUTS else rows @ self._bag.T
        return products.unflatten(0, (len(weight), -1)).mT + (bias - self._mean @ weight)

    def pool(self, attention: Tensor) -> Tensor:
        """(K, C, F), for `attention`, (K, C, N), that sums to 1."""
        if self._copies is not None:
            return attention.bmm(self._copies)
        return (attention @ self._bag - self._mean) * self._gain


class StackedScores(NamedTuple):
    bag: Tensor
    """(K, C) logits: the slide's score."""
    attention: Tensor
    """(K, C, N), summing to 1 over the tiles."""
    critical: Tensor | None = None
    """(K, C) logits of each class's highest-scoring tile, if the network has them."""


@dataclass(frozen=True)
class Network(ABC):
    """For F = `width` features and C = `outputs`."""

    NAME: ClassVar[str]
    BETAS: ClassVar[tuple[float, float]] = (0.9, 0.999)
    ATTENTION: ClassVar[tuple[str, ...]] = ()
    """The layers that only say where to look. They come last."""
    PATIENCE: ClassVar[float] = inf
    """A classifier stops after this many epochs without a lower validation loss."""

    width: int
    outputs: int

    @property
    @abstractmethod
    def linears(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each layer."""

    @abstractmethod
    def __call__(self, layers: Layers, tiles: Tiles, padding: Tensor | None = None) -> StackedScores:
        """`padding`, (N,), is true for rows that are not tiles."""

    @abstractmethod
    def tile_scores(self, layers: Layers, tiles: Tiles) -> Tensor:
        """(K, N, C): the logits of each tile as a bag of its own."""

    def loss(self, scores: StackedScores, target: Tensor) -> Tensor:
        """(K,): the cross-entropy against `target`, (C,)."""
        if self.outputs == 1:
            return F.binary_cross_entropy_with_logits(scores.bag, target.expand_as(scores.bag), reduction="none")[:, 0]
        return -scores.bag.log_softmax(1) @ target

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        pairs = ({name: shape, f"{name}_bias": (1, shape[1])} for name, shape in self.linears.items())
        return {name: shape for pair in pairs for name, shape in pair.items()}

    @property
    def size(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def size_without_attention(self) -> int:
        return self.size - sum((self.linears[name][0] + 1) * self.linears[name][1] for name in self.ATTENTION)

    def layers(self, weights: Tensor) -> Layers:
        """Views, each (K, inputs, outputs), of `weights`, (K, P)."""
        shapes = self.shapes
        parts = weights.split([prod(shape) for shape in shapes.values()], 1)
        return {name: part.unflatten(1, shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def row(self, layers: Layers) -> Tensor:
        """The inverse of `layers`."""
        return torch.cat([layers[name].flatten(1) for name in self.shapes], 1)

    def initial(self, seed: int) -> Tensor:
        """One classifier, (P,): orthogonal weights and zero biases."""
        weights, generator = torch.zeros(1, self.size), torch.Generator().manual_seed(seed)
        for name in self.linears:
            torch.nn.init.orthogonal_(self.layers(weights)[name][0], generator=generator)
        return weights[0]

    def at_once(self, bag: Tensor) -> int:
        """How many classifiers should read `bag`, (N, F), together, so that memory does not grow with K."""
        widest = max(outputs for _, outputs in self.linears.values())
        return max(1, (_CPU_NUMBERS if bag.is_cpu else _GPU_NUMBERS) // (len(bag) * widest))


def linear(layers: Layers, name: str, x: Tensor | Tiles) -> Tensor:
    weight, bias = layers[name], layers[f"{name}_bias"]
    return x.linear(weight, bias) if isinstance(x, Tiles) else torch.baddbmm(bias, x, weight)


def mask_padding(padding: Tensor | None, logits: Tensor) -> Tensor:
    """`logits`, (..., N), such that neither a maximum nor a softmax sees the padding."""
    return logits if padding is None else logits.masked_fill(padding, -torch.inf)
