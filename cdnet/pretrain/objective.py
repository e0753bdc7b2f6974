"""What DINO and SimCLR have in common: a network with a head, trained on micro-batches over any number of ranks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cdnet.models import gpu
from cdnet.models.network import Network
from cdnet.pretrain.loader import Views
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import Schedule

Figures = dict[str, Tensor]
"""What a step measured, the same on every rank and still on the device."""


class Headed(nn.Module):
    def __init__(self, network: Network, head: nn.Module) -> None:
        super().__init__()
        self.network, self.head = network, head

    def forward(self, groups: Sequence[Views]) -> tuple[Tensor, Tensor]:
        """The features and the head's outputs, a row for each view of each tile."""
        with gpu.autocast(groups[0].image.device):
            features = torch.cat([self.network.encode(*views) for views in groups])
            return features.detach(), self.head(features)


class Objective(nn.Module):
    """Its state dict and its optimiser's are all the state that training has."""

    optimiser: torch.optim.Optimizer

    def __init__(self, student: Headed, schedule: Schedule, ranks: Ranks) -> None:
        super().__init__()
        self.student = student.to(ranks.device)
        self.schedule, self.settings, self.ranks = schedule, schedule.settings, ranks
        self._ddp = None
        if ranks.count > 1:
            ddp = DistributedDataParallel(self.student, gradient_as_bucket_view=True)
            object.__setattr__(self, "_ddp", ddp)  # not a submodule, or the state would hold the student twice

    @property
    def product(self) -> Network:
        """The network that is published."""
        return self.student.network

    def step(self, step: int, batches: Iterator[list[Views]], count: int) -> Figures:
        """One optimiser step on this rank's next `count` micro-batches."""
        raise NotImplementedError

    def run_student(self, groups: Sequence[Views]) -> tuple[Tensor, Tensor]:
        return (self._ddp or self.student)(groups)

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        """Ranks average their gradients in the last micro-batch's backward pass only."""
        return nullcontext() if is_last or self._ddp is None else self._ddp.no_sync()

    def totals(self, sums: Sequence[Figures], features: Sequence[Tensor]) -> Figures:
        """Sums over micro-batches and ranks, with the features' mean and covariance, in one exchange."""
        rows = torch.cat(list(features)).double()
        rows_in_all = 2 * self.settings.batch_size
        figures = {name: torch.stack([part[name] for part in sums]).sum(0).double() for name in sums[0]}
        figures |= {"feature_mean": rows.sum(0) / rows_in_all, "covariance": rows.T @ rows / rows_in_all}
        flat = self.ranks.sum_(torch.cat([value.flatten() for value in figures.values()]))
        pieces = flat.split([value.numel() for value in figures.values()])
        figures = {name: piece.view_as(value) for (name, value), piece in zip(figures.items(), pieces, strict=True)}
        figures["covariance"] -= torch.outer(figures["feature_mean"], figures["feature_mean"])
        return figures
