"""Gated attention (Ilse, Tomczak and Welling, 2018) with CLAM's layer sizes, but without CLAM's instance loss."""

from torch import Tensor, nn

from cdnet.mil.networks.base import MilNetwork, Scores, make_orthogonal, over_patches

HIDDEN = 512
GATE = 256


class GatedAttention(MilNetwork):
    NAME = "gated_attention"
    READERS = ("hidden",)
    ATTENTION = ("content", "gate", "attention")
    PATIENCE = 5
    ACTIVATIONS = HIDDEN

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs)
        self.hidden = nn.Linear(width, HIDDEN)
        self.bag = nn.Linear(HIDDEN, outputs)
        self.content = nn.Linear(HIDDEN, GATE)
        self.gate = nn.Linear(HIDDEN, GATE)
        self.attention = nn.Linear(GATE, 1)
        make_orthogonal(self)

    def forward(self, features: Tensor, mask: Tensor) -> Scores:
        hidden = self.hidden(features).relu_()  # (B, N, 512)
        gated = self.content(hidden).tanh_() * self.gate(hidden).sigmoid_()
        attention = over_patches(self.attention(gated).mT, mask)  # (B, 1, N)
        return Scores(self.bag((attention @ hidden)[:, 0]), attention)
