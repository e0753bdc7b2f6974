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

from cdnet.models.network import Network
from cdnet.pretrain.loader import Views
from cdnet.pretrain.objective import Figures, Headed, Objective
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import Schedule


def nt_xent(projections: Tensor, temperature: float) -> Tensor:
    """`projections` is (2, B, dim); each view must pick its partner out of the other 2B - 1."""
    rows = F.normalize(projections.flatten(0, 1), dim=1)
    index = torch.arange(len(rows), device=rows.device)
    logits = (rows @ rows.T / temperature).masked_fill(index[:, None] == index, -torch.inf)
    return F.cross_entropy(logits, index.roll(len(rows) // 2))


class SimCLR(Objective):
    def __init__(self, network: Network, schedule: Schedule, ranks: Ranks) -> None:
        width = network.width
        projector = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width // 2))
        super().__init__(Headed(network, projector), schedule, ranks)
        decay = self.settings.simclr_weight_decay
        self.optimiser = torch.optim.Adam(self.student.parameters(), weight_decay=decay, fused=True)

    def step(self, step: int, batches: Iterator[list[Views]], count: int) -> Figures:
        held = [groups[:1] for groups in islice(batches, count)]
        one_pass = count == self.ranks.count == 1  # ranks may differ in `count`, but must not in what they exchange
        with torch.set_grad_enabled(one_pass):
            features, outputs = zip(*map(self.student, held), strict=True)
        mine = torch.cat([output.detach().unflatten(0, (2, -1)) for output in outputs], 1)
        loss, gradient = self._loss_and_gradient(mine)
        pieces = gradient.split([len(output) // 2 for output in outputs], 1)
        for index, (groups, piece) in enumerate(zip(held, pieces, strict=True)):
            with self.accumulating(index == count - 1):
                output = outputs[0] if one_pass else self.run_student(groups)[1]
                output.float().backward(piece.flatten(0, 1) * self.ranks.count)  # DDP divides by the ranks
        self.optimiser.param_groups[0]["lr"] = self.schedule.learning_rate(step)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return self.totals([{"loss": loss / self.ranks.count}], features)

    def _loss_and_gradient(self, mine: Tensor) -> tuple[Tensor, Tensor]:
        """The whole step's loss, and its gradient for this rank's projections (2, share, dim)."""
        share = self.ranks.share(self.settings.batch_size)
        projections = F.pad(mine.float(), (0, 0, share.start, self.settings.batch_size - share.stop))
        loss = nt_xent(self.ranks.sum_(projections).requires_grad_(), self.settings.simclr_temperature)
        (gradient,) = torch.autograd.grad(loss, projections)
        return loss.detach(), gradient[:, share.start : share.stop]
