"""SimCLR (Chen et al., arXiv:2002.05709), as DSMIL trains its ResNet.

The loss compares every view with all others of the step, so micro-batches cannot simply be summed. The step
first projects every view without a graph, takes the loss's gradient with respect to those projections, and then
carries that gradient back through the network one micro-batch at a time.
"""

from collections.abc import Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdnet.models.network import EncoderNetwork
from cdnet.pretrain.loader import Views
from cdnet.pretrain.objective import NetworkWithHead, Objective, StepMetrics
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import TrainingSchedule


def nt_xent(projections: Tensor, temperature: float) -> Tensor:
    """Computes SimCLR's loss on projections (2, B, dim): each view must pick its partner from the other 2B - 1."""
    rows = F.normalize(projections.flatten(0, 1), dim=1)
    index = torch.arange(len(rows), device=rows.device)
    logits = (rows @ rows.T / temperature).masked_fill(index[:, None] == index, -torch.inf)
    return F.cross_entropy(logits, index.roll(len(rows) // 2))


class SimCLR(Objective):
    def __init__(self, network: EncoderNetwork, schedule: TrainingSchedule, ranks: Ranks) -> None:
        width = network.width
        projector = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width // 2))
        super().__init__(NetworkWithHead(network, projector), schedule, ranks)
        decay = self.settings.simclr_weight_decay
        self.optimiser = torch.optim.Adam(self.student.parameters(), weight_decay=decay, fused=True)

    def step(self, step: int, batches: Iterator[list[Views]], count: int) -> StepMetrics:
        large_views = [groups[:1] for groups in islice(batches, count)]
        # Ranks may differ in `count` but must make the same exchanges, so only a single rank takes the short way.
        one_pass = count == self.ranks.count == 1
        with torch.set_grad_enabled(one_pass):
            features, outputs = zip(*map(self.student, large_views), strict=True)
        projections = torch.cat([output.detach().unflatten(0, (2, -1)) for output in outputs], 1)
        loss, gradient = self._loss_and_gradient(projections)

        pieces = gradient.split([len(output) // 2 for output in outputs], 1)
        for index, (groups, piece) in enumerate(zip(large_views, pieces, strict=True)):
            with self.accumulating(is_last=index == count - 1):
                output = outputs[0] if one_pass else self.run_student(groups)[1]
                output.float().backward(piece.flatten(0, 1) * self.ranks.count)  # DDP divides by the ranks

        self.optimiser.param_groups[0]["lr"] = self.schedule.learning_rate(step)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return self.totals([{"loss": loss / self.ranks.count}], features)

    def _loss_and_gradient(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the whole step's loss, and its gradient for this rank's own projections (2, share, dim)."""
        share = self.ranks.share(self.settings.batch_size)
        # Each rank pads its part with zeros, so that the sum over ranks gathers the whole batch.
        projections = F.pad(own.float(), (0, 0, share.start, self.settings.batch_size - share.stop))
        self.ranks.sum_(projections).requires_grad_()
        loss = nt_xent(projections, self.settings.simclr_temperature)
        (gradient,) = torch.autograd.grad(loss, projections)
        return loss.detach(), gradient[:, share.start : share.stop]
