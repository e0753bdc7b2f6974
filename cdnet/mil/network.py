"""What the kinds of slide classifier share. Each runs K classifiers at once on the same bag.

A classifier is one row of numbers, so that a subset of them is one gather and one Adam call.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Layers = dict[str, Tensor]

_CPU_NUMBERS, _GPU_NUMBERS = 2**20, 2**27


class Scores(NamedTuple):
    bag: Tensor
    """(K, C) logits: the slide's score."""
    attention: Tensor
    """(K, C, N), summing to 1 over the tiles."""
    critical: Tensor | None = None
    """(K, C) logits of each class's highest-scoring tile, if the network has them."""


@dataclass(frozen=True)
class Network(ABC):
    """For F = `width` features and C = `outputs`. Bags are (K, N, F): as each classifier standardises them."""

    NAME: ClassVar[str]
    BETAS: ClassVar[tuple[float, float]] = (0.9, 0.999)
    ATTENTION: ClassVar[tuple[str, ...]] = ()
    """The layers that only say where to look. They come last."""

    width: int
    outputs: int

    @property
    @abstractmethod
    def linears(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each layer."""

    @abstractmethod
    def __call__(self, layers: Layers, bag: Tensor, padding: Tensor | None = None) -> Scores:
        """`padding`, (N,), is true for rows that are not tiles."""

    @abstractmethod
    def tile_scores(self, layers: Layers, bag: Tensor) -> Tensor:
        """(K, N, C): the logits of each tile as a bag of its own."""

    def loss(self, scores: Scores, target: Tensor) -> Tensor:
        """(K,): the cross-entropy against `target`, (C,)."""
        if self.outputs == 1:
            return F.binary_cross_entropy_with_logits(scores.bag, target.expand_as(scores.bag), reduction="none")[:, 0]
        return -scores.bag.log_softmax(1) @ target

    @property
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
        widest = max(self.width, *(outputs for _, outputs in self.linears.values()))
        return max(1, (_CPU_NUMBERS if bag.is_cpu else _GPU_NUMBERS) // (len(bag) * widest))


def linear(layers: Layers, name: str, x: Tensor) -> Tensor:
    return torch.baddbmm(layers[f"{name}_bias"], x, layers[name])


def tanh(x: Tensor) -> Tensor:
    """On AMD cores torch's own takes ten times as long as its sigmoid."""
    return (2 * x).sigmoid_().mul(2).sub_(1) if x.is_cpu else x.tanh()


def without(padding: Tensor | None, logits: Tensor) -> Tensor:
    """`logits`, (..., N), such that neither a maximum nor a softmax sees the padding."""
    return logits if padding is None else logits.masked_fill(padding, -torch.inf)


def standardised(bag: Tensor, mean: Tensor, gain: Tensor) -> Tensor:
    """`bag`, (N, F), as each of K classifiers reads it."""
    return (bag - mean[:, None]).mul_(gain[:, None])
