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
from cdnet.models.network import EncoderNetwork
from cdnet.models.vit import ViT
from cdnet.pretrain.loader import Views
from cdnet.pretrain.objective import NetworkWithHead, Objective, StepMetrics
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import TrainingSchedule


class DinoHead(nn.Module):
    """An MLP, L2 normalisation, then a weight-normalised layer whose row k is g_k · v_k / ‖v_k‖."""

    def __init__(self, width: int, settings: PretrainSettings) -> None:
        super().__init__()
        hidden = settings.head_width
        bottleneck = settings.bottleneck_width
        self.mlp = nn.Sequential(
            nn.Linear(width, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, bottleneck),
        )
        initialise(self.mlp)
        self.v = nn.Linear(bottleneck, settings.prototypes, bias=False).weight
        self.g = nn.Parameter(torch.ones(settings.prototypes, 1), requires_grad=settings.views == "authors")

    def forward(self, features: Tensor) -> Tensor:
        return _logits(self.mlp(features), self.v, self.g)


@gpu.compiled_when_fast
def _logits(bottleneck: Tensor, v: Tensor, g: Tensor) -> Tensor:
    prototypes = v * (g / v.norm(dim=1, keepdim=True))
    return F.linear(F.normalize(bottleneck.float(), dim=1), prototypes)


@gpu.compiled_when_fast
def dino_sums(student: Tensor, teacher: Tensor, centre: Tensor, temperatures: Tensor) -> StepMetrics:
    """Returns the loss and the teacher's statistics, each averaged over views and summed over tiles.

    `student` is (V, B, K), with the two large views first, and `teacher` is (2, B, K). `temperatures` holds the
    student's and then the teacher's.
    """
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
    """Clips each gradient by its own norm, as DINO does, and not by the norm of all together."""
    norms = torch.stack(torch._foreach_norm(gradients))
    factors = (limit / (norms + 1e-6)).clamp(max=1)
    torch._foreach_mul_(gradients, factors.unbind())


class Dino(Objective):
    """The student, its teacher, and the centre that is subtracted from the teacher's logits."""

    centre: Tensor

    def __init__(self, network: EncoderNetwork, schedule: TrainingSchedule, ranks: Ranks) -> None:
        head = DinoHead(network.width, schedule.settings).to(ranks.device)
        if schedule.settings.warm_start and ranks.rank == 0:  # DDP copies rank 0's weights to the others.
            from cdnet.models.warm_start import start_from

            start_from(cast(ViT, network), schedule.settings.warm_start)
        super().__init__(NetworkWithHead(network, head), schedule, ranks)
        self._last_layer = head.v, head.g
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()
        self.register_buffer("centre", torch.zeros(self.settings.prototypes, device=ranks.device))
        self.optimiser = torch.optim.AdamW(self._groups(), fused=True)

    def _groups(self) -> list[dict[str, Any]]:
        """Returns the optimiser's parameter groups. Checkpoints depend on their order, so it must not change."""
        context_stream = tuple(f"network.{name}" for name in ViT.CONTEXT_WEIGHTS)
        groups = defaultdict(list)
        for name, parameter in self.student.named_parameters():
            if parameter.requires_grad:
                is_warm = self.settings.warm_start and name.startswith(context_stream)
                rate = self.settings.warm_start_rate if is_warm else 1.0
                groups[rate, parameter.ndim > 1].append(parameter)
        return [
            {"params": groups[rate, decays], "rate": rate, "decays": decays}
            for rate, decays in sorted(groups, reverse=True)
        ]

    @property
    def trained_network(self) -> EncoderNetwork:
        return self.teacher.network

    def step(self, step: int, batches: Iterator[list[Views]], count: int) -> StepMetrics:
        # The temperatures are a tensor, so that a new value does not recompile the loss.
        temperatures = self.centre.new_full((2,), self.settings.student_temperature)
        temperatures[1:].fill_(self.schedule.teacher_temperature(step))
        results = []
        for index in range(count):
            results.append(self._accumulate(next(batches), temperatures, is_last=index == count - 1))
        metrics = self.totals(*zip(*results, strict=True))
        self.centre.lerp_(metrics.pop("mean_logits").float(), 1 - self.settings.centre_momentum)
        target = metrics.pop("mean_target")
        # This is the mutual information between a view and its target.
        metrics["information"] = -target.xlogy(target).sum() - metrics["teacher_entropy"]
        self._update(step)
        return metrics

    def _accumulate(self, groups: list[Views], temperatures: Tensor, is_last: bool) -> tuple[StepMetrics, Tensor]:
        """Adds one micro-batch's gradients. Returns its part of the step's metrics, and the teacher's features."""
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
        """Steps the optimiser, and moves the teacher toward the student."""
        if step < self.schedule.frozen_steps:
            for parameter in self._last_layer:
                parameter.grad = None  # Unlike zero, this also stops weight decay and Adam's moments.
        student = list(self.student.parameters())
        gradients = [parameter.grad for parameter in student if parameter.grad is not None]
        clip_each_(gradients, self.settings.clip_norm)
        for group in self.optimiser.param_groups:
            group["lr"] = group["rate"] * self.schedule.learning_rate(step)
            group["weight_decay"] = group["decays"] * self.schedule.weight_decay(step)
        self.optimiser.step()
        self.optimiser.zero_grad()
        torch._foreach_lerp_([*self.teacher.parameters()], [*student], 1 - self.schedule.teacher_momentum(step))
