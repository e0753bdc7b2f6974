"""What DINO and SimCLR have in common: a network with a head, trained on micro-batches over any number of ranks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import starmap

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from cdnet.models import gpu
from cdnet.models.network import EncoderNetwork
from cdnet.pretrain.loader import Views
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import TrainingSchedule

StepMetrics = dict[str, Tensor]
"""What a step measured. The values are the same on every rank, and still on the device."""


class NetworkWithHead(nn.Module):
    def __init__(self, network: EncoderNetwork, head: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.head = head

    def forward(self, groups: Sequence[Views]) -> tuple[Tensor, Tensor]:
        """Returns the features and the head's outputs, with a row for each view of each tile."""
        with gpu.autocast(self.network.device):
            features = torch.cat(list(starmap(self.network.encode, groups)))
            return features.detach(), self.head(features)


class Objective(nn.Module):
    """A self-supervised training method. Its state dict and its optimiser's hold all the state that training has."""

    optimiser: torch.optim.Optimizer

    def __init__(self, student: NetworkWithHead, schedule: TrainingSchedule, ranks: Ranks) -> None:
        super().__init__()
        self.student = student.to(ranks.device)
        self.schedule = schedule
        self.settings = schedule.settings
        self.ranks = ranks
        self._ddp = None
        if ranks.count > 1:
            ddp = DistributedDataParallel(self.student, gradient_as_bucket_view=True)
            object.__setattr__(self, "_ddp", ddp)  # As a submodule, it would put the student in the state twice.

    @property
    def trained_network(self) -> EncoderNetwork:
        """The network that is stored as the encoder when training ends."""
        return self.student.network

    def step(self, step: int, batches: Iterator[list[Views]], count: int) -> StepMetrics:
        """Takes one optimiser step on this rank's next `count` micro-batches."""
        raise NotImplementedError

    def run_student(self, groups: Sequence[Views]) -> tuple[Tensor, Tensor]:
        return (self._ddp or self.student)(groups)

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        """Returns a context for one micro-batch. Ranks average their gradients only in the last one's backward pass."""
        return nullcontext() if is_last or self._ddp is None else self._ddp.no_sync()

    def totals(self, sums: Sequence[StepMetrics], features: Sequence[Tensor]) -> StepMetrics:
        """Sums the metrics over micro-batches and ranks, and adds the features' mean and covariance."""
        metrics = {}
        for name in sums[0]:
            metrics[name] = torch.stack([part[name] for part in sums]).sum(0).double()
        rows = torch.cat(list(features)).double()
        rows_in_all = 2 * self.settings.batch_size
        metrics["feature_mean"] = rows.sum(0) / rows_in_all
        metrics["covariance"] = rows.T @ rows / rows_in_all
        # One flat tensor needs only one exchange between the ranks.
        flat = self.ranks.sum_(parameters_to_vector(metrics.values()))
        vector_to_parameters(flat, metrics.values())
        metrics["covariance"] -= torch.outer(metrics["feature_mean"], metrics["feature_mean"])
        return metrics
