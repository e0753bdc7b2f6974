"""Gated attention (Ilse, Tomczak and Welling, 2018) at CLAM's sizes, without CLAM's loss on tiles."""

from torch import Tensor

from cdnet.mil.network import Layers, Network, StackedScores, Tiles, linear, mask_padding
from cdnet.mil.products import tanh_

HIDDEN, GATE = 512, 256


class GatedAttention(Network):
    NAME = "gated_attention"
    ATTENTION = ("content", "gate", "attention")
    PATIENCE = 5

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        attention = {"content": (HIDDEN, GATE), "gate": (HIDDEN, GATE), "attention": (GATE, 1)}
        return {"hidden": (self.width, HIDDEN), "bag": (HIDDEN, self.outputs), **attention}

    def __call__(self, layers: Layers, tiles: Tiles, padding: Tensor | None = None) -> StackedScores:
        hidden = linear(layers, "hidden", tiles).relu_()  # (K, N, 512)
        gated = tanh_(linear(layers, "content", hidden)) * linear(layers, "gate", hidden).sigmoid_()
        attention = mask_padding(padding, linear(layers, "attention", gated).mT).softmax(2)  # (K, 1, N)
        logits = linear(layers, "bag", attention.bmm(hidden))
        return StackedScores(logits.squeeze(1), attention.expand(-1, self.outputs, -1))

    def tile_scores(self, layers: Layers, tiles: Tiles) -> Tensor:
        return linear(layers, "bag", linear(layers, "hidden", tiles).relu_())
