"""DSMIL (Li, Li and Eliceiri, 2021) for K classifiers at once, all reading the same bag.

A classifier is one row of numbers, so that a subset of them is one gather and one Adam call. Since they
share the bag, nothing is padded and their first layers are a single matrix product.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

QUERY = 128


class Scores(NamedTuple):
    bag: Tensor
    """(K, C) logits: the slide's score."""
    critical: Tensor
    """(K, C) logits of each class's highest-scoring instance."""
    attention: Tensor
    """(K, C, N), summing to 1 over the instances."""


@dataclass(frozen=True)
class Dsmil:
    """The network for F = `width` features and C = `outputs`."""

    width: int
    outputs: int

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        f, c = self.width, self.outputs
        # `first` is the instance classifier (C rows) above the first layer of the query network.
        layers = {"first": (c + QUERY, f), "query": (QUERY, QUERY), "bag": (c, c * f)}
        return {**layers, **{f"{name}_bias": (rows, 1) for name, (rows, _) in layers.items()}}

    def layers(self, weights: Tensor) -> dict[str, Tensor]:
        """Views, each (K, rows, columns), of `weights`, (K, P)."""
        shapes = self.shapes
        parts = weights.split([prod(shape) for shape in shapes.values()], 1)
        return {name: part.unflatten(1, shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def initial(self, generator: torch.Generator) -> Tensor:
        """One classifier, (P,): orthogonal weights and zero biases."""
        weights = torch.zeros(1, sum(map(prod, self.shapes.values())))
        layers = self.layers(weights)
        for matrix in (*layers["first"][0].split([self.outputs, QUERY]), layers["query"][0], layers["bag"][0]):
            torch.nn.init.orthogonal_(matrix, generator=generator)
        return weights[0]

    def outside_queries(self) -> Tensor:
        """(P,): 1 for the instance and bag classifiers' weights, and 0 for the query network's."""
        mask = torch.ones(1, sum(map(prod, self.shapes.values())))
        for name, layer in self.layers(mask).items():
            if not name.startswith("bag"):
                layer[:, -QUERY:] = 0
        return mask[0]

    def __call__(self, weights: Tensor, mean: Tensor, gain: Tensor, bag: Tensor) -> Scores:
        """Scores `bag`, (N, F), which classifier k reads as (bag - mean[k]) * gain[k]."""
        w, mean, gain = self.layers(weights), mean[:, None], gain[:, None]
        # Standardising the weights instead of the bag spares K copies of it.
        centre = mean[0]
        bag, mean = bag - centre, mean - centre
        first = w["first"] * gain
        hidden = (first.flatten(0, 1) @ bag.T).unflatten(0, first.shape[:2]) + (w["first_bias"] - first @ mean.mT)
        instances, hidden = hidden.split([self.outputs, QUERY], 1)  # (K, C, N), (K, 128, N)
        critical, at = instances.max(2)
        queries = torch.baddbmm(w["query_bias"], w["query"], hidden.relu()).tanh()
        keys = queries.gather(2, at[:, None].expand(-1, QUERY, -1))  # (K, 128, C)
        attention = (keys.mT @ queries * QUERY**-0.5).softmax(2)
        embedding = (attention @ bag - mean) * gain  # (K, C, F)
        logits = torch.baddbmm(w["bag_bias"], w["bag"], embedding.flatten(1)[..., None])
        return Scores(logits[..., 0], critical, attention)

    def tile_scores(self, weights: Tensor, mean: Tensor, gain: Tensor, bag: Tensor) -> Tensor:
        w = self.layers(weights)
        linear = w["bag"].unflatten(2, (self.outputs, -1)).sum(2) * gain[:, None]
        return linear @ (bag - mean[0]).T + w["bag_bias"] - linear @ (mean - mean[0])[..., None]


def loss(scores: Scores, target: Tensor) -> Tensor:
    """(K,): half the bag's and half the critical instances' cross-entropy against `target`, (C,)."""
    logits = torch.stack([scores.bag, scores.critical], 1)
    return F.binary_cross_entropy_with_logits(logits, target.expand_as(logits), reduction="none").mean((1, 2))
