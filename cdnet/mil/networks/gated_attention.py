"""Gated attention (Ilse, Tomczak and Welling, 2018) with CLAM's layer sizes, but without CLAM's instance loss."""

from torch import Tensor

from cdnet.mil.networks.base import Layers, MilNetwork, StackedScores, StandardisedBag, linear, mask_padding
from cdnet.mil.networks.products import tanh_

HIDDEN = 512
GATE = 256


class GatedAttention(MilNetwork):
    NAME = "gated_attention"
    ATTENTION = ("content", "gate", "attention")
    PATIENCE = 5

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        return {
            "hidden": (self.width, HIDDEN),
            "bag": (HIDDEN, self.outputs),
            "content": (HIDDEN, GATE),
            "gate": (HIDDEN, GATE),
            "attention": (GATE, 1),
        }

    def __call__(self, layers: Layers, bag: StandardisedBag, padding: Tensor | None = None) -> StackedScores:
        hidden = linear(layers, "hidden", bag).relu_()  # (K, N, 512)
        gated = tanh_(linear(layers, "content", hidden)) * linear(layers, "gate", hidden).sigmoid_()
        attention = mask_padding(padding, linear(layers, "attention", gated).mT).softmax(2)  # (K, 1, N)
        logits = linear(layers, "bag", attention.bmm(hidden))
        return StackedScores(logits.squeeze(1), attention.expand(-1, self.outputs, -1))

    def patch_logits(self, layers: Layers, bag: StandardisedBag) -> Tensor:
        return linear(layers, "bag", linear(layers, "hidden", bag).relu_())
