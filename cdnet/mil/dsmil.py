"""DSMIL (Li, Li and Eliceiri, 2021): attention is each tile's likeness to the highest-scoring one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.mil.network import Layers, Network, StackedScores, Tiles, linear, mask_padding
from cdnet.mil.products import tanh_

QUERY = 128


class Dsmil(Network):
    NAME = "dsmil"
    BETAS = (0.5, 0.9)
    ATTENTION = ("hidden", "query")

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        f, c = self.width, self.outputs
        return {"instance": (f, c), "bag": (c * f, c), "hidden": (f, QUERY), "query": (QUERY, QUERY)}

    def __call__(self, layers: Layers, tiles: Tiles, padding: Tensor | None = None) -> StackedScores:
        critical, at = mask_padding(padding, linear(layers, "instance", tiles).mT).max(2)  # (K, C)
        queries = tanh_(linear(layers, "query", linear(layers, "hidden", tiles).relu_()))  # (K, N, 128)
        keys = queries.gather(1, at[..., None].expand(-1, -1, QUERY)) * QUERY**-0.5  # (K, C, 128)
        attention = mask_padding(padding, keys.bmm(queries.mT)).softmax(2)
        logits = linear(layers, "bag", tiles.pool(attention).flatten(1)[:, None])
        return StackedScores(logits.squeeze(1), attention, critical)

    def tile_scores(self, layers: Layers, tiles: Tiles) -> Tensor:
        return tiles.linear(layers["bag"].unflatten(1, (self.outputs, -1)).sum(1), layers["bag_bias"])

    def loss(self, scores: StackedScores, target: Tensor) -> Tensor:
        """Half the bag's and half the critical tiles' cross-entropy, with a sigmoid for each output."""
        assert scores.critical is not None
        logits = torch.stack([scores.bag, scores.critical], 1)
        return F.binary_cross_entropy_with_logits(logits, target.expand_as(logits), reduction="none").mean((1, 2))
