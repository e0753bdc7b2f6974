"""The base class of the slide-level models."""

from math import inf
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn


class Scores(NamedTuple):
    """A network's output for a batch of bags."""

    logits: Tensor
    """(B, C)."""
    attention: Tensor
    """(B, C, N), or (B, 1, N) if all outputs share it. It sums to 1 over the patches."""
    auxiliary: tuple[Tensor, ...] = ()
    """Further logits, each (B, C), that training also fits to the label."""


class MilNetwork(nn.Module):
    """An ordinary module, built for F = `width` features and C = `outputs`.

    Several copies of it run at once under `torch.vmap`. So it keeps no buffers, and does not branch on tensors' values.
    """

    NAME: ClassVar[str]
    """The value of `mil.classifier` that selects it. It is also stored in the classifier's file."""
    BETAS: ClassVar[tuple[float, float]] = (0.9, 0.999)
    """Adam's betas."""
    ATTENTION: ClassVar[tuple[str, ...]] = ()
    """The layers that compute attention, which weight decay skips by default."""
    READERS: ClassVar[tuple[str, ...]] = ()
    """Optionally, all the linear layers that read the features. A large bag is then given unstandardised, which is
    faster, and these layers make up for that. The features' only other use may be to pool them through `pooled`.
    """
    HEADS: ClassVar[tuple[str, ...]] = ("bag",)
    """The layers that give logits. With mini-batches they start at 0: few steps cannot undo a random start."""
    PATIENCE: ClassVar[float] = inf
    """A member stops after this many epochs without a lower validation loss."""
    SIGMOID: ClassVar[bool] = False
    """Whether each class's output is trained through a sigmoid of its own, in place of a softmax."""
    ACTIVATIONS: ClassVar[int] = 128
    """Roughly the size of its largest activation for each patch. It sets how many members run at once."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.width = width
        self.outputs = outputs
        self.pooled = nn.Identity()
        """Marks an attention-weighted mean of the features: see `READERS`."""
        self.feature_dropout: Dropout | None = None
        """If it is set, training hides some of the features from the network, the same in all patches of a bag."""

    def forward(self, features: Tensor, mask: Tensor) -> Scores:
        """Scores standardised `features`, (B, N, F). `mask`, (B, N), is false for rows that only pad a bag."""
        raise NotImplementedError


class Dropout(nn.Dropout):
    """On a CPU, comparing uniform numbers is several times as fast as the Bernoulli draws of torch's own dropout."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand_like(x) >= self.p) / (1 - self.p) if self.training else x


def make_orthogonal(network: nn.Module) -> None:
    """Gives every linear layer orthogonal weights and a zero bias."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)


def over_patches(logits: Tensor, mask: Tensor) -> Tensor:
    """Returns the softmax of `logits`, (B, C, N), over each bag's own patches."""
    return logits.masked_fill(~mask[:, None], -inf).softmax(2)
