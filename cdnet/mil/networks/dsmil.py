"""DSMIL (Li, Li and Eliceiri, 2021): attention is each patch's similarity to the highest-scoring patch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.mil.networks.base import Layers, MilNetwork, StackedScores, StandardisedBag, linear, mask_padding
from cdnet.mil.networks.products import tanh_

QUERY = 128


class Dsmil(MilNetwork):
    NAME = "dsmil"
    BETAS = (0.5, 0.9)
    ATTENTION = ("hidden", "query")

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        return {
            "instance": (self.width, self.outputs),
            "bag": (self.outputs * self.width, self.outputs),
            "hidden": (self.width, QUERY),
            "query": (QUERY, QUERY),
        }

    def __call__(self, layers: Layers, bag: StandardisedBag, padding: Tensor | None = None) -> StackedScores:
        critical, critical_index = mask_padding(padding, linear(layers, "instance", bag).mT).max(2)  # (K, C)
        queries = tanh_(linear(layers, "query", linear(layers, "hidden", bag).relu_()))  # (K, N, 128)
        keys = queries.gather(1, critical_index[..., None].expand(-1, -1, QUERY)) * QUERY**-0.5  # (K, C, 128)
        attention = mask_padding(padding, keys.bmm(queries.mT)).softmax(2)
        logits = linear(layers, "bag", bag.pool(attention).flatten(1)[:, None])
        return StackedScores(logits.squeeze(1), attention, critical)

    def patch_logits(self, layers: Layers, bag: StandardisedBag) -> Tensor:
        return bag.linear(layers["bag"].unflatten(1, (self.outputs, -1)).sum(1), layers["bag_bias"])

    def loss(self, scores: StackedScores, target: Tensor) -> Tensor:
        """Averages the cross-entropies of the bag and of its critical patches, with a sigmoid for each output."""
        assert scores.critical is not None
        logits = torch.stack([scores.bag, scores.critical], 1)
        return F.binary_cross_entropy_with_logits(logits, target.expand_as(logits), reduction="none").mean((1, 2))
