"""DINO's training step as it is usually written, on the reference model: the baseline of pre-training."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.encoder import reference_model, tiles_on_device
from benchmarks.rates import DEVICE, ON_GPU
from cdnet.config.pretrain import PretrainSettings
from cdnet.cuda_graphs import GraphRecorder
from cdnet.geometry import CONTEXT_FACTOR
from cdnet.models.gpu import autocast, training_precision


def reference_step(settings: PretrainSettings, compiled: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a step that takes the context and the detail. Rows 2i and 2i + 1 are the views of tile i."""
    network = reference_model(settings)
    hidden = settings.head_width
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
        teacher_logits = logits(teacher, context, detail)
        student_logits = logits(student, context, detail)
        targets = ((teacher_logits - centre) / 0.04).softmax(1)
        targets = targets.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)  # Each view learns from its partner.
        loss = F.cross_entropy(student_logits / 0.1, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(student.parameters(), 3.0)
        optimiser.step()
        optimiser.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.004)
            centre.lerp_(teacher_logits.mean(0), 0.1)
        return loss.detach()

    return step


def reference_step_alone(settings: PretrainSettings) -> Callable[[], Tensor]:
    """Returns the step on views that are already on the device. On a GPU it is compiled, and run as a CUDA graph."""
    detail = tiles_on_device(2 * settings.batch_size).to(training_precision(DEVICE)).div_(255)
    step = partial(reference_step(settings, compiled=ON_GPU), F.avg_pool2d(detail, CONTEXT_FACTOR), detail)
    return _Recorded(step) if ON_GPU else step


class _Recorded:
    """A graph holds only addresses, so this keeps the step's weights and inputs alive beside it."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self._step = step
        self._recorder = GraphRecorder(DEVICE)
        self._replay = self._recorder.record(step)

    def __call__(self) -> Tensor:
        return self._replay()
