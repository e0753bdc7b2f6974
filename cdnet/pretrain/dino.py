"""DINO (Caron et al., arXiv:2104.14294): a student learns to match its own running mean across views."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdnet.config.pretrain import PretrainSettings
from cdnet.models import gpu
from cdnet.models.layers import initialise
from cdnet.models.network import Network
from cdnet.models.vit import ViT
from cdnet.pretrain.loader import Views
from cdnet.pretrain.objective import Figures, Headed, Objective
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import Schedule


class DinoHead(nn.Module):
    """An MLP, L2 normalisation, then a weight-normalised layer whose row k is g_k · v_k / ‖v_k‖."""

    def __init__(self, width: int, settings: PretrainSettings) -> None:
        super().__init__()
        hidden, bottleneck = settings.head_width, settings.bottleneck_width
        self.mlp = nn.Sequential(
            nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, bottleneck)
        )
        initialise(self.mlp)
        self.v = nn.Linear(bottleneck, settings.prototypes, bias=False).weight
        self.g = nn.Parameter(torch.ones(settings.prototypes, 1), requires_grad=settings.views == "authors")

    def forward(self, features: Tensor) -> Tensor:
        return _logits(self.mlp(features), self.v, self.g)


@gpu.compiled_when_fast
def _logits(bottleneck: Tensor, v: Tensor, g: Tensor) -> Tensor:
    return F.linear(F.normalize(bottleneck.float(), dim=1), v * (g / v.norm(dim=1, keepdim=True)))


@gpu.compiled_when_fast
def dino_sums(student: Tensor, teacher: Tensor, centre: Tensor, temperatures: Tensor) -> Figures:
    """Sums over tiles of means over views. `student` is (V, B, K), large views first, and `teacher` (2, B, K)."""
    log_student = (student.float() / temperatures[0]).log_softmax(-1)
    log_targets = ((teacher.float() - centre) / temperatures[1]).log_softmax(-1)
    targets = log_targets.exp()
    other_views = log_student.sum(0) - log_student[:2]  # a view is never its own target
    return {
        "loss": -(targets * other_views).sum() / (2 * (len(student) - 1)),
        "teacher_entropy": -(targets * log_targets).sum() / 2,
        "mean_target": targets.sum((0, 1)) / 2,
        "mean_logits": teacher.float().sum((0, 1)) / 2,
    }


def clip_each_(gradients: list[Tensor], limit: float) -> None:
    """Clip tensor by tensor, not by the norm of all together."""
    norms = torch.stack(torch._foreach_norm(gradients))
    torch._foreach_mul_(gradients, list((limit / (norms + 1e-6)).clamp(max=1).unbind()))


class Dino(Objective):
    centre: Tensor

    def __init__(self, network: Network, schedule: Schedule, ranks: Ranks) -> None:
        head = DinoHead(network.width, schedule.settings).to(ranks.device)
        if schedule.settings.warm_start and ranks.rank == 0:  # DDP gives its weights to the other ranks
            from cdnet.models.warm_start import start_from

            start_from(cast(ViT, network), schedule.settings.warm_start)
        super().__init__(Headed(network, head), schedule, ranks)
        self._last_layer = head.v, head.g
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()
        self.register_buffer("centre", torch.zeros(self.settings.prototypes, device=ranks.device))
        self.optimiser = torch.optim.AdamW(self._groups(), fused=True)

    def _groups(self) -> list[dict[str, Any]]:
        """Their order numbers the optimiser's state in a checkpoint."""
        warm = tuple(f"network.{name}" for name in ViT.CONTEXT_WEIGHTS if self.settings.warm_start)
        groups = defaultdict(list)
        for name, parameter in self.student.named_parameters():
            if parameter.requires_grad:
                rate = self.settings.warm_start_rate if name.startswith(warm) else 1.0
                groups[rate, parameter.ndim > 1].append(parameter)
        return [
            {"params": groups[rate, decays], "rate": rate, "decays": decays}
            for rate, decays in sorted(groups, reverse=True)
        ]

    @property
    def product(self) -> Network:
        return self.teacher.network

    def step(self, step: int, batches: Iterator[list[Views]], count: int) -> Figures:
        # A tensor, so that a new temperature does not recompile the loss.
        temperatures = self.centre.new_full((2,), self.settings.student_temperature)
        temperatures[1:].fill_(self.schedule.teacher_temperature(step))
        sums, features = zip(
            *(self._accumulate(next(batches), temperatures, index == count - 1) for index in range(count)), strict=True
        )
        figures = self.totals(sums, features)
        self.centre.lerp_(figures.pop("mean_logits").float(), 1 - self.settings.centre_momentum)
        target = figures.pop("mean_target")
        figures["information"] = -target.xlogy(target).sum() - figures["teacher_entropy"]  # between view and target
        self._update(step)
        return figures

    def _accumulate(self, groups: list[Views], temperatures: Tensor, is_last: bool) -> tuple[Figures, Tensor]:
        large = groups[0]._replace(keep=None)
        n = len(large.image) // 2
        with torch.no_grad():
            features, teacher = self.teacher([large])
        with self.accumulating(is_last):
            _, student = self.run_student(groups)
            with gpu.autocast(self.ranks.device):
                sums = dino_sums(student.unflatten(0, (-1, n)), teacher.unflatten(0, (2, n)), self.centre, temperatures)
            (sums["loss"] * (self.ranks.count / self.settings.batch_size)).backward()  # DDP divides by the ranks
        return {name: value.detach() / self.settings.batch_size for name, value in sums.items()}, features

    @torch.no_grad()
    def _update(self, step: int) -> None:
        if step < self.schedule.frozen_steps:
            for parameter in self._last_layer:
                parameter.grad = None  # not zero: no decay and no Adam state either
        student, teacher = list(self.student.parameters()), list(self.teacher.parameters())
        clip_each_([parameter.grad for parameter in student if parameter.grad is not None], self.settings.clip_norm)
        for group in self.optimiser.param_groups:
            group["lr"] = group["rate"] * self.schedule.learning_rate(step)
            group["weight_decay"] = group["decays"] * self.schedule.weight_decay(step)
        self.optimiser.step()
        self.optimiser.zero_grad()
        torch._foreach_lerp_([*teacher], [*student], 1 - self.schedule.teacher_momentum(step))
