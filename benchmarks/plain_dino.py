"""DINO's training step as it is usually written, on the plain model: the baseline of pre-training."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.encoder import plain_model, tiles_on_device
from benchmarks.rates import DEVICE, ON_GPU
from cdnet.config.pretrain import PretrainSettings
from cdnet.cuda_graphs import GraphRecorder
from cdnet.geometry import CONTEXT_FACTOR
from cdnet.models.gpu import autocast, training_precision


def plain_step(settings: PretrainSettings, compiled: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """The step takes the context and the detail. Rows 2i and 2i + 1 are the views of tile i."""
    network, hidden = plain_model(settings), settings.head_width
    mlp = nn.Sequential(
        nn.Linear(network.cls.shape[-1], hidden),
        nn.GELU(),
        nn.Linear(hidden, hidden),
        nn.GELU(),
        nn.Linear(hidden, settings.bottleneck_width),
    )
    prototypes = nn.Linear(settings.bottleneck_width, settings.prototypes, bias=False)
    student = nn.ModuleList([network, mlp, prototypes]).to(DEVICE)
    teacher = copy.deepcopy(student).requires_grad_(False)
    centre = torch.zeros(settings.prototypes, device=DEVICE)
    optimiser = torch.optim.AdamW(student.parameters(), 1e-5, fused=True, capturable=compiled)
    if compiled:
        student[0].compile_blocks()
        teacher[0].compile_blocks()

    def logits(modules: nn.ModuleList, context: Tensor, detail: Tensor) -> Tensor:
        network, mlp, prototypes = modules
        with autocast(DEVICE):
            bottleneck = F.normalize(mlp(network(context, detail)))
            return F.linear(bottleneck, F.normalize(prototypes.weight)).float()

    def step(context: Tensor, detail: Tensor) -> Tensor:
        t, s = logits(teacher, context, detail), logits(student, context, detail)
        loss = F.cross_entropy(s / 0.1, ((t - centre) / 0.04).softmax(1).unflatten(0, (-1, 2)).flip(1).flatten(0, 1))
        loss.backward()
        nn.utils.clip_grad_norm_(student.parameters(), 3.0)
        optimiser.step()
        optimiser.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.004)
            centre.lerp_(t.mean(0), 0.1)
        return loss.detach()

    return step


def plain_step_alone(settings: PretrainSettings) -> Callable[[], Tensor]:
    """The step on views that are already on the device. On a GPU it is compiled, and replayed as a CUDA graph."""
    detail = tiles_on_device(2 * settings.batch_size).to(training_precision(DEVICE)).div_(255)
    step = partial(plain_step(settings, compiled=ON_GPU), F.avg_pool2d(detail, CONTEXT_FACTOR), detail)
    return _Recorded(step) if ON_GPU else step


class _Recorded:
    """A graph holds only addresses, so this keeps the step's weights and inputs alive beside it."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self._step, self._recorder = step, GraphRecorder(DEVICE)
        self._replay = self._recorder.record(step)

    def __call__(self) -> Tensor:
        return self._replay()
