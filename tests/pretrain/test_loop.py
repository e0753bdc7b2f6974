"""Runs in one process: every encoder, health, checkpoints and the ways in which a run is stopped."""

import gc
import math
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openslide
import pytest
import torch
import torchvision.transforms.v2.functional as TF

from cdnet.config.pretrain import REGIONS, TRAINED, PretrainSettings
from cdnet.errors import Refusal
from cdnet.models import gpu
from cdnet.models.folder import load_encoder
from cdnet.pretrain.dino import Dino, DinoHead
from cdnet.pretrain.job import Preempted, TrainingOutcome
from cdnet.pretrain.loop import build_objective
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import plan_schedule
from tests.models.helpers import textured
from tests.pretrain.helpers import health, quick, run, weights, write_pack

pytestmark = pytest.mark.usefixtures("no_gpus")


def before_step(monkeypatch, number, action):
    step = Dino.step

    def interrupted(self, index, *rest):
        if index + 1 == number:
            action(self)
        return step(self, index, *rest)

    monkeypatch.setattr(Dino, "step", interrupted)


def saved_steps(folder):
    return sorted(int(path.stem.split("-")[1]) for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize("encoder", TRAINED)
def test_every_encoder_trains_and_accumulation_changes_nothing(encoder, packs, tmp_path):
    settings, reports = quick(encoder=encoder, max_steps=4), []
    assert run(packs, settings, tmp_path / "whole", reports.append) == TrainingOutcome(4, 0)
    run(packs, settings.model_copy(update={"micro_batch_size": 2}), tmp_path / "parts")
    start = (
        build_objective(plan_schedule(18, settings), Ranks(torch.device("cpu"))).trained_network.state_dict().values()
    )
    moved = weights(tmp_path / "whole") - torch.cat([value.flatten() for value in start])
    assert (weights(tmp_path / "parts") - weights(tmp_path / "whole")).norm() < 0.05 * moved.norm()

    record, trained = health(tmp_path / "whole"), load_encoder(tmp_path / "whole/out")
    assert record["loss"] == pytest.approx(health(tmp_path / "parts")["loss"], rel=1e-2)
    assert (trained.name, trained.grid) == (encoder, settings.grid * REGIONS.get(encoder, 1))
    assert (reports[0].step, reports[-1].step, reports[-1].loss) == (0, 4, record["loss"][-1])
    assert record.pop("step") == [1, 2, 3, 4]
    absent = {name for name, column in record.items() if None in column}
    assert absent == (set() if settings.objective == "dino" else {"teacher_entropy", "kl"})
    assert all(min(column) >= 0 for name, column in record.items() if name not in absent)


@pytest.mark.slow
def test_the_full_size_model_steps_on_and_embeds_real_tissue(shared, tmp_path):
    slide = openslide.OpenSlide(shared / "data/slides/ectopic-pancreas-20x.svs")
    regions = [slide.read_region((x, 4000), 0, (896, 896)).convert("RGB") for x in (3000, 4000)]
    tiles = torch.stack([TF.pil_to_tensor(region) for region in regions])
    run([write_pack(tmp_path / "pack", tiles)], PretrainSettings(batch_size=2, epochs=2), tmp_path)
    assert 9 < health(tmp_path)["loss"][0] < math.log(65_536) + 0.5
    features = load_encoder(tmp_path / "out").embed(tiles)
    assert features.shape == (2, 1, 384)
    assert (features[0] - features[1]).norm() > 0.01


def test_ctrl_c_checkpoints_the_step_that_it_interrupts(packs, tmp_path, monkeypatch):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run(packs, quick(), tmp_path)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize("stop_at", [1, 4])  # while the last layer has no Adam state, and in the second epoch
def test_sigterm_checkpoints_and_the_restart_continues_exactly(stop_at, packs, tmp_path, monkeypatch):
    run(packs, quick(), tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(Preempted) as stopped:
        before_step(patch, stop_at, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        run(packs, quick(), tmp_path)
    assert (stopped.value.code, saved_steps(tmp_path), list((tmp_path / "out").iterdir())) == (143, [stop_at], [])
    assert run(packs[::-1], quick(), tmp_path) == TrainingOutcome(6, stop_at)
    assert torch.equal(weights(tmp_path), weights(tmp_path / "uninterrupted"))
    assert health(tmp_path)["loss"] == health(tmp_path / "uninterrupted")["loss"]


def test_checkpoints_are_pruned_and_a_damaged_one_is_skipped(packs, tmp_path):
    settings = quick(checkpoint_seconds=0)
    run(packs, settings, tmp_path)
    wanted = weights(tmp_path)
    assert saved_steps(tmp_path) == [5, 6]
    assert run(packs, settings, tmp_path) == TrainingOutcome(6, 6)
    newest = max((tmp_path / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    with pytest.warns(UserWarning, match="skipped and deleted"):
        assert run(packs, settings, tmp_path) == TrainingOutcome(6, 5)
    assert torch.equal(weights(tmp_path), wanted)


def test_a_checkpoint_that_cannot_be_opened_stops_the_run_and_is_kept(packs, tmp_path):
    settings = quick(checkpoint_seconds=0, max_steps=2)
    run(packs, settings, tmp_path)
    newest = max((tmp_path / "checkpoints").iterdir())
    newest.unlink()
    newest.symlink_to(newest)
    with pytest.raises(OSError, match="symbolic links"):
        run(packs, settings, tmp_path)
    assert saved_steps(tmp_path) == [1, 2]


def test_other_settings_or_tiles_never_adopt_a_checkpoint(packs, tmp_path):
    run(packs, quick(checkpoint_seconds=0, max_steps=2), tmp_path)
    assert run(packs, quick(max_steps=2, seed=1), tmp_path).resumed_from_step == 0
    assert run(packs[:2], quick(max_steps=2), tmp_path).resumed_from_step == 0
    assert run(packs, quick(max_steps=2, micro_batch_size=1), tmp_path).resumed_from_step == 2


def test_a_newer_checkpoint_is_refused(packs, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("cdnet.checkpoints.VERSION", 2)
        run(packs, quick(checkpoint_seconds=0, max_steps=1), tmp_path)
    with pytest.raises(Refusal, match="format version 2"):
        run(packs, quick(max_steps=1), tmp_path)


def test_identical_runs_share_a_checkpoint_folder(packs, tmp_path):
    settings = quick(checkpoint_seconds=0, max_steps=15)
    run(packs, settings, tmp_path / "alone")
    (tmp_path / "common").mkdir()
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "checkpoints").symlink_to(tmp_path / "common")
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        list(pool.map(lambda name: run(packs, settings, tmp_path / name), "ab"))
    assert all(torch.equal(weights(tmp_path / name), weights(tmp_path / "alone")) for name in "ab")
    assert saved_steps(tmp_path / "a") == [14, 15]


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(packs, tmp_path, monkeypatch):
    settings = quick(checkpoint_seconds=0)
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="not finite at step 3"):
        before_step(patch, 3, lambda dino: dino.student.network.cls.data.fill_(np.nan))
        run(packs, settings, tmp_path)
    assert not list((tmp_path / "out").iterdir())
    assert run(packs, settings, tmp_path) == TrainingOutcome(6, 2)


@pytest.mark.parametrize("steps", [12, 40])
def test_a_head_with_a_constant_output_is_a_collapse(steps, packs, tmp_path, monkeypatch):
    forward = DinoHead.forward
    monkeypatch.setattr(DinoHead, "forward", lambda head, features: forward(head, 0 * features + 1))
    with pytest.raises(Refusal, match=f"collapsed: at step {min(steps, 20)},.*same output"):
        run(packs, quick(max_steps=steps), tmp_path)
    assert not list((tmp_path / "out").iterdir())


def test_features_that_do_not_vary_are_a_collapse(tmp_path):
    black = write_pack(tmp_path / "black", 0 * textured(5))
    with pytest.raises(Refusal, match="same features"):
        run([black], quick(encoder="simclr@5x", input_scaling="unit", max_steps=10), tmp_path)


def process_state():
    return {
        "random": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state()[1].tolist(),
        "threads": (torch.get_num_threads(), threading.active_count()),
        "precision": (
            torch.get_float32_matmul_precision(),
            torch.get_default_dtype(),
            torch.is_autocast_enabled("cpu"),
        ),
        "gradients": torch.is_grad_enabled(),
        "handlers": (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)),
    }


@pytest.mark.parametrize("interrupted", [False, True])
def test_training_leaves_the_callers_process_as_it_was(interrupted, packs, tmp_path, monkeypatch):
    weights_in_use, errors = [], []

    def watch(dino):
        weights_in_use.append(weakref.ref(dino.student.network.cls))
        if interrupted:
            raise KeyboardInterrupt

    before_step(monkeypatch, 2, watch)
    with torch.no_grad():  # as a notebook that is used for inference may have it
        before = process_state()
        try:
            run(packs, quick(max_steps=2, checkpoint_seconds=0), tmp_path)
        except KeyboardInterrupt as error:
            errors.append(error)  # A notebook keeps its last error.
        assert process_state() == before
    gc.collect()
    assert len(errors) == interrupted
    assert [reference() for reference in weights_in_use] == [None]


def test_compiled_functions_leave_the_compilers_settings_as_they_were(monkeypatch):
    def compiler_settings(x=None):
        return torch._dynamo.config.recompile_limit, torch._dynamo.config.optimize_ddp

    monkeypatch.setattr(gpu, "is_fast", lambda x: True)
    monkeypatch.setattr(gpu, "compile_function", lambda function: function)
    before = compiler_settings()
    assert gpu.compiled_when_fast(compiler_settings)(torch.ones(1)) == (64, False) != before
    assert compiler_settings() == before


def test_planning_and_launching_do_not_import_torch():
    code = (
        "import sys, cdnet.config.encoders, cdnet.pretrain.launch, cdnet.pretrain.schedule, cdnet.pretrain.packs;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
