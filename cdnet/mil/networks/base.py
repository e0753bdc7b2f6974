"""The base class of the slide-level models. A model runs K classifiers at once on the same bag.

Each classifier's parameters are one row of a (K, P) matrix, so selecting some of them takes one gather, and updating
them takes one Adam call.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.mil.networks.products import times_bag

Layers = dict[str, Tensor]
"""Weights and biases by name, each (K, inputs, outputs)."""

_MAX_CPU_ACTIVATIONS = 2**20
_MAX_GPU_ACTIVATIONS = 2**27
_MAX_COPIED_PATCHES = 128
_FEW_OUTPUTS = 16


class StandardisedBag:
    """A bag, (N, F), that classifier k reads as (bag − mean[k]) × gain[k].

    A small bag is copied and standardised for each classifier. For a large bag it is cheaper to fold the
    standardisation into the weights, which gives the same result.
    """

    def __init__(self, bag: Tensor, mean: Tensor, gain: Tensor) -> None:
        self._copies: Tensor | None = None
        if len(bag) <= _MAX_COPIED_PATCHES:
            self._copies = (bag - mean[:, None]).mul_(gain[:, None])
        else:
            # Centre the bag first, or features far from zero would lose precision in the products.
            self._bag = bag - mean[0]
            self._mean = (mean - mean[0])[:, None]
            self._gain = gain[:, None]

    def linear(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Applies each classifier's linear layer to every patch, and returns (K, N, outputs)."""
        if self._copies is not None:
            return torch.baddbmm(bias, self._copies, weight)
        weight = weight * self._gain.mT
        rows = weight.mT.flatten(0, 1)
        # oneDNN copies the bag, which does not pay for a narrow layer.
        products = times_bag(rows, self._bag) if weight.shape[2] > _FEW_OUTPUTS else rows @ self._bag.T
        return products.unflatten(0, (len(weight), -1)).mT + (bias - self._mean @ weight)

    def pool(self, attention: Tensor) -> Tensor:
        """Returns the weighted mean of the patches, (K, C, F). `attention` is (K, C, N) and sums to 1."""
        if self._copies is not None:
            return attention.bmm(self._copies)
        return (attention @ self._bag - self._mean) * self._gain


class StackedScores(NamedTuple):
    """The output of K classifiers for one bag."""

    bag: Tensor
    """(K, C): the slide's logits."""
    attention: Tensor
    """(K, C, N), summing to 1 over the patches."""
    critical: Tensor | None = None
    """(K, C): the logit of each class's highest-scoring patch. Only DSMIL has it."""


@dataclass(frozen=True)
class MilNetwork(ABC):
    """An architecture for F = `width` features and C = `outputs`. It holds no weights: they are passed to each call.

    A subclass sets `NAME` and implements `linears`, `__call__` and `patch_logits`.
    """

    NAME: ClassVar[str]
    """The value of `mil.classifier` that selects it. It is also stored in the classifier's file."""
    BETAS: ClassVar[tuple[float, float]] = (0.9, 0.999)
    """Adam's betas."""
    ATTENTION: ClassVar[tuple[str, ...]] = ()
    """The layers that compute attention, which weight decay skips by default. They must come last in `linears`."""
    PATIENCE: ClassVar[float] = inf
    """A classifier stops after this many epochs without a lower validation loss."""

    width: int
    outputs: int

    @property
    @abstractmethod
    def linears(self) -> dict[str, tuple[int, int]]:
        """The number of inputs and outputs of each linear layer, by name."""

    @abstractmethod
    def __call__(self, layers: Layers, bag: StandardisedBag, padding: Tensor | None = None) -> StackedScores:
        """Scores the bag. `padding`, (N,), is true for rows that are not patches."""

    @abstractmethod
    def patch_logits(self, layers: Layers, bag: StandardisedBag) -> Tensor:
        """Returns (K, N, C): the logits that each patch would get if it were the whole bag."""

    def loss(self, scores: StackedScores, target: Tensor) -> Tensor:
        """Returns each classifier's cross-entropy, (K,), against `target`, (C,)."""
        if self.outputs == 1:
            return F.binary_cross_entropy_with_logits(scores.bag, target.expand_as(scores.bag), reduction="none")[:, 0]
        return -scores.bag.log_softmax(1) @ target

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The shape of each weight and bias, in the order in which a classifier's row holds them."""
        shapes = {}
        for name, shape in self.linears.items():
            shapes[name] = shape
            shapes[f"{name}_bias"] = (1, shape[1])
        return shapes

    @property
    def size(self) -> int:
        """The number of parameters of one classifier."""
        return sum(map(prod, self.shapes.values()))

    @property
    def size_without_attention(self) -> int:
        return sum(
            prod(shape) for name, shape in self.shapes.items() if name.removesuffix("_bias") not in self.ATTENTION
        )

    def layers(self, weights: Tensor) -> Layers:
        """Splits `weights`, (K, P), into a view for each layer."""
        parts = weights.split([prod(shape) for shape in self.shapes.values()], 1)
        return {name: part.unflatten(1, self.shapes[name]) for name, part in zip(self.shapes, parts, strict=True)}

    def flatten(self, layers: Layers) -> Tensor:
        """Joins the layers into (K, P). This is the inverse of `layers`."""
        return torch.cat([layers[name].flatten(1) for name in self.shapes], 1)

    def initial_weights(self, seed: int) -> Tensor:
        """Returns one untrained classifier, (P,), with orthogonal weights and zero biases."""
        weights = torch.zeros(1, self.size)
        generator = torch.Generator().manual_seed(seed)
        for name in self.linears:
            torch.nn.init.orthogonal_(self.layers(weights)[name][0], generator=generator)
        return weights[0]

    def max_batch(self, bag: Tensor) -> int:
        """Returns how many classifiers may read `bag` at once. The limit keeps memory from growing with K."""
        widest = max(outputs for _, outputs in self.linears.values())
        activations = _MAX_CPU_ACTIVATIONS if bag.is_cpu else _MAX_GPU_ACTIVATIONS
        return max(1, activations // (len(bag) * widest))


def linear(layers: Layers, name: str, x: Tensor | StandardisedBag) -> Tensor:
    """Applies the named layer of each classifier to the bag, or to that classifier's activations, (K, N, inputs)."""
    weight, bias = layers[name], layers[f"{name}_bias"]
    if isinstance(x, StandardisedBag):
        return x.linear(weight, bias)
    return torch.baddbmm(bias, x, weight)


def mask_padding(padding: Tensor | None, logits: Tensor) -> Tensor:
    """Sets the padding in `logits`, (..., N), to −∞, so that a maximum or a softmax ignores it."""
    return logits if padding is None else logits.masked_fill(padding, -torch.inf)
