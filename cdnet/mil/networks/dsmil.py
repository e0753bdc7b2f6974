"""DSMIL (Li, Li and Eliceiri, 2021): attention is each patch's similarity to the highest-scoring patch."""

from math import inf

from torch import Tensor, nn

from cdnet.mil.networks.base import MilNetwork, Scores, make_orthogonal, over_patches

QUERY = 128


class Dsmil(MilNetwork):
    NAME = "dsmil"
    BETAS = (0.5, 0.9)
    READERS = ("instance", "hidden")
    ATTENTION = ("hidden", "query")
    HEADS = ("instance", "bag")
    SIGMOID = True

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs)
        self.instance = nn.Linear(width, outputs)
        self.bag = nn.Linear(outputs * width, outputs)
        self.hidden = nn.Linear(width, QUERY)
        self.query = nn.Linear(QUERY, QUERY)
        make_orthogonal(self)

    def forward(self, features: Tensor, mask: Tensor) -> Scores:
        critical, critical_index = self.instance(features).masked_fill(~mask[..., None], -inf).max(1)  # (B, C)
        queries = self.query(self.hidden(features).relu_()).tanh_()  # (B, N, 128)
        keys = queries.gather(1, critical_index[..., None].expand(-1, -1, QUERY)) * QUERY**-0.5  # (B, C, 128)
        attention = over_patches(keys @ queries.mT, mask)
        return Scores(self.bag(self.pooled(attention @ features).flatten(1)), attention, (critical,))
