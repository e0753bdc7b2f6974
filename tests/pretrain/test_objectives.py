"""Steps of DINO and SimCLR against the method written out step by step."""

import copy
import itertools
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F

from benchmarks.reference import ReferenceCDNet
from cdnet.config.pretrain import PretrainSettings
from cdnet.pretrain.dino import DinoHead
from cdnet.pretrain.health import effective_rank
from cdnet.pretrain.loader import GpuViewMaker, Loader
from cdnet.pretrain.loop import build_objective
from cdnet.pretrain.packs import Packs
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.sampling import samples
from cdnet.pretrain.schedule import plan_schedule
from cdnet.pretrain.simclr import nt_xent
from tests.models.helpers import relative_error
from tests.pretrain.helpers import health, quick, run

CPU = torch.device("cpu")


def test_the_head_has_the_methods_parameters():
    with torch.device("meta"):
        head, fixed = DinoHead(384, PretrainSettings()), DinoHead(384, PretrainSettings(views="dino"))
    assert sum(parameter.numel() for parameter in head.parameters()) == 22_352_128
    assert (head.g.requires_grad, fixed.g.requires_grad) == (True, False)


def reference_logits(modules, groups):
    network, head = modules
    features = torch.cat([network(views.image / 255, views.detail / 255) for views in groups])
    return F.normalize(head.mlp(features)) @ (head.g * F.normalize(head.v)).T


@pytest.mark.parametrize(("views", "terms"), [("authors", 2), ("dino", 18)])
def test_dino_steps_equal_the_method_written_out(views, terms, packs):
    settings = quick(
        encoder="cdnet", views=views, drop_path=0, input_scaling="unit", final_weight_decay=20, clip_norm=0.5
    )
    schedule = plan_schedule(18, settings)
    ours = build_objective(schedule, Ranks(CPU))
    student = torch.nn.ModuleList([ReferenceCDNet(96, 3, 2), copy.deepcopy(ours.student.head)])
    student[0].load_state_dict(ours.student.network.state_dict())
    teacher, centre = copy.deepcopy(student).requires_grad_(False), 0
    start = {name: value.clone() for name, value in student.named_parameters()}
    optimiser = torch.optim.AdamW([{"params": [parameter]} for parameter in student.parameters()])

    with closing(Loader(Packs(packs), samples(18, schedule, 2, 0), settings, CPU, threads=1)) as loader:
        for step, groups in enumerate(loader):
            t, s = reference_logits(teacher, groups[:1]), reference_logits(student, groups).split(5)
            targets = ((t - centre) / settings.teacher_temperature).softmax(1).split(5)
            pairs = [(i, j) for i, j in itertools.product(range(2), range(len(s))) if i != j]
            loss = sum(F.cross_entropy(s[j] / settings.student_temperature, targets[i]) for i, j in pairs) / terms
            centre = settings.centre_momentum * centre + (1 - settings.centre_momentum) * t.mean(0)
            optimiser.zero_grad()
            loss.backward()
            for group, parameter in zip(optimiser.param_groups, student.parameters(), strict=True):
                torch.nn.utils.clip_grad_norm_(parameter, settings.clip_norm)
                group["lr"] = schedule.learning_rate(step)
                group["weight_decay"] = schedule.weight_decay(step) if parameter.ndim > 1 else 0
            if step < 2:
                student[1].v.grad = student[1].g.grad = None
            optimiser.step()
            momentum = schedule.teacher_momentum(step)
            for mean, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
                mean.copy_(momentum * mean + (1 - momentum) * parameter.detach())

            metrics = ours.step(step, iter([groups]), 1)
            assert metrics["loss"].item() == pytest.approx(loss.item(), rel=2e-3)
            entropy = torch.special.entr(torch.cat(targets)).sum(1).mean()
            assert metrics["teacher_entropy"].item() == pytest.approx(entropy.item(), rel=5e-3, abs=1e-3)

    assert relative_error(ours.centre, centre) < 1e-3
    for name, wanted in teacher.named_parameters():
        got = ours.teacher.get_parameter(("network" if name[0] == "0" else "head") + name[1:])
        if not name.endswith("qkv.bias"):  # the keys' bias has no effect, so Adam follows its rounding errors
            assert (got - wanted).norm() <= 0.02 * (wanted - start[name]).norm(), name


def test_nt_xent_equals_its_definition():
    projections = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
    rows = projections.flatten(0, 1)
    similar = (F.cosine_similarity(rows[:, None], rows[None], dim=2) / 0.5).exp()
    wanted = sum(-(similar[i, (i + 3) % 6] / (similar[i].sum() - similar[i, i])).log() for i in range(6)) / 6
    torch.testing.assert_close(nt_xent(projections, 0.5), wanted)


def test_effective_rank():
    assert effective_rank(torch.eye(7)) == pytest.approx(7)
    assert effective_rank(torch.ones(7, 7).double()) == pytest.approx(1, abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {},
        # Local views double what a GPU must compile.
        pytest.param({"views": "dino"}, marks=[pytest.mark.slow] * torch.cuda.is_available()),
        pytest.param({"encoder": "simclr@20x"}, marks=pytest.mark.slow),
    ],
)
def test_the_gpu_route_gives_the_cpus_losses(changes, packs, tmp_path, request, monkeypatch):
    settings = quick(max_steps=2, teacher_temperature=0.04, student_temperature=0.1, **changes)
    with monkeypatch.context() as without_gpus:
        without_gpus.setenv("CUDA_VISIBLE_DEVICES", "")
        without_gpus.setattr("torch.cuda.is_available", lambda: False)
        run(packs, settings, tmp_path / "cpu")
    if not torch.cuda.is_available():
        request.getfixturevalue("as_if_on_a_gpu")
        monkeypatch.setattr("cdnet.pretrain.loader.CpuViewMaker", GpuViewMaker)
    run(packs, settings, tmp_path / "gpu")
    got, wanted = health(tmp_path / "gpu")["loss"], health(tmp_path / "cpu")["loss"]
    assert got[0] == pytest.approx(wanted[0], rel=0.02)
    # DINO's loss falls by about 2.6 in this step, and the rounding of bfloat16 alone moves that by up to 0.05.
    assert got[1] == pytest.approx(wanted[1], abs=0.1)
