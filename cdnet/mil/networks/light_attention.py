"""A small gated attention that pools the features themselves, as nnMIL does (arXiv:2511.14907).

It starts out as mean pooling, so it needs few steps and few slides.
A narrow hidden layer is pooled beside the features. As in nnMIL, each step sees only some of the features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdnet.mil.networks.base import Dropout, MilNetwork, Scores, over_patches

HIDDEN = 64
GATE = 32


class LightAttention(MilNetwork):
    NAME = "light_attention"
    READERS = ("hidden", "gates")
    ATTENTION = ("gates", "attention")

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs)
        self.feature_dropout = Dropout(0.4)
        self.hidden = nn.Linear(width, HIDDEN)
        self.gates = nn.Linear(width, 2 * GATE)
        self.attention = nn.Linear(GATE, 1)
        self.dropout = Dropout(0.25)
        self.bag = nn.Linear(width + HIDDEN, outputs)

    def forward(self, features: Tensor, mask: Tensor) -> Scores:
        # One wide product reads the features faster than two narrow ones.
        weight, bias = (
            torch.cat([self.gates.weight, self.hidden.weight]),
            torch.cat([self.gates.bias, self.hidden.bias]),
        )
        gates, hidden = F.linear(features, weight, bias).split([2 * GATE, HIDDEN], 2)
        content, gate = gates.sigmoid().chunk(2, 2)
        attention = over_patches(self.attention((2 * content - 1) * gate).mT, mask)  # (B, 1, N)
        pooled = torch.cat([self.pooled(attention @ features), attention @ hidden.relu()], 2)
        return Scores(self.bag(self.dropout(pooled[:, 0])), attention)
