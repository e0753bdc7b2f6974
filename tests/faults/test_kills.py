"""SIGKILL, again and again. Each command takes up what the last one left, and the end must be the undisturbed one."""

import json
import random
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from cdnet.graph.order import STAGES
from tests.faults.injection import COMMITS, WRITES, AtNextWrite, During, kill, kill_in
from tests.faults.lab import COMMANDS, assert_nothing_was_made_twice
from tests.support import computed, rows

STEPS = {
    "run": [
        "planning.prepare.prepare",
        *(f"stages.{name}.process" for name in ("tile", "pack", "embed")),
        *(f"stages.{name}.run" for name in ("survey", "pretrain", "collect", "evaluate", "report", "promote")),
    ],
    "predict": [f"stages.{name}.run" for name in ("predict", "heatmap", "deliver")],
    "export": ["operations.export.export"],
}
ORDER = ["prepare", *STAGES, "export"]


def again(lab, command, fault):
    """A prediction that was killed in the instant of moving its files into place says so, and leaves none cut short."""
    if (ended := getattr(lab, command)(fault)).status == 1:
        assert "Remove the earlier results" in ended.refusal
        shutil.rmtree(lab.out)
        return again(lab, command, fault)
    return ended


@pytest.mark.parametrize("events", [COMMITS, pytest.param(WRITES, marks=pytest.mark.slow)], ids=["commits", "writes"])
def test_killed_before_each_kind_of_write(new_lab, undisturbed, events, tmp_path):
    fault = AtNextWrite(new_lab.disk, events, kill, tmp_path / "injected")
    for command in COMMANDS:
        while (ended := again(new_lab, command, fault)).killed:
            pass
        assert not ended.status, ended.stderr
    injected = {point.split()[1].split("/")[1] for point in fault.injected() if " store/" in point}
    assert injected >= {folder.name for folder in new_lab.store.iterdir()} - {"scratch"}
    assert new_lab.outcome() == undisturbed.outcome
    assert_nothing_was_made_twice(new_lab, undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_each_stage_killed_at_a_random_moment(new_lab, undisturbed, seed):
    results = undisturbed.saved.glob(f"disk/store/runs/{undisturbed.results['run']['run']}/*-0.json")
    seconds, rng = {file.name[:-7]: json.loads(file.read_text())["seconds"] for file in results}, random.Random(seed)
    for command, functions in STEPS.items():
        for function in sorted(functions, key=lambda name: ORDER.index(name.split(".")[1])):
            stage = function.split(".")[1]
            fault = During(f"cdnet.{function}", rng.random() * seconds.get(stage, 0.03))
            assert again(new_lab, command, fault).killed, stage
        assert again(new_lab, command, None).result
    assert new_lab.outcome() == undisturbed.outcome
    assert_nothing_was_made_twice(new_lab, undisturbed)


@pytest.mark.slow
def test_pretraining_killed_at_random_moments_ends_with_the_undisturbed_weights(lab, tmp_path):
    def pretrain(fault=None):
        return lab.cdnet("pretrain", "--slides", lab.slides, "--labels", lab.sheet, *lab.options, fault=fault)

    def trained(result):
        encoder = Path(result["encoder"])
        return (encoder / "encoder.safetensors").read_bytes(), [row["loss"] for row in rows(encoder / "health.parquet")]

    lab.pairs, rng = ("pretrain.max_steps=40", "pretrain.drop_path=0.3"), random.Random(0)
    calm = trained(pretrain().result)
    shutil.rmtree(lab.store / "encoder")
    for step in (3, 15, 27):
        soon = partial(kill_in, rng.uniform(0, 0.05))
        fault = AtNextWrite(lab.store, COMMITS, soon, tmp_path / str(step), f"{step:09}.safetensors")
        assert pretrain(fault).killed
    result = pretrain().result
    assert result["work"]["pretrain"]["resumed_from_step"] >= 26
    assert trained(result) == calm
    assert not list(lab.store.glob("checkpoints/*"))


@pytest.mark.slow
def test_a_study_killed_before_each_kind_of_commit_ends_with_the_undisturbed_table(new_lab, tmp_path):
    def study(fault=None):
        encoders = "--encoder=vit@5x", "--encoder=cdnet+vit@5x"
        given = "--slides", new_lab.slides, "--labels", new_lab.sheet, *encoders, *new_lab.options
        return new_lab.cdnet("study", *given, fault=fault)

    def outcome(result):
        made = Counter(file.parts[-3] for file in new_lab.store.glob("*/*/manifest-*.json"))
        return made, Path(result["table_csv"]).read_text(), [rows(row["predictions"]) for row in result["rows"]]

    calm = outcome(study().result)
    shutil.rmtree(new_lab.store)
    fault = AtNextWrite(new_lab.disk, COMMITS, kill, tmp_path / "injected")
    while (ended := study(fault)).killed:
        pass
    assert {point.split("/")[1] for point in fault.injected()} >= calm[0].keys() >= {"encoder", "evaluate", "study"}
    assert outcome(ended.result) == calm


@pytest.mark.slow
def test_gc_killed_before_each_kind_of_removal(lab, undisturbed, tmp_path):
    fault = AtNextWrite(lab.disk, ("os.remove",), kill, tmp_path / "injected")
    while lab.gc(fault).killed:
        assert not any(computed(lab.run().result).values())
    assert len(fault.injected()) > 5
    assert lab.gc().result["kinds"] == {}
    assert lab.all_commands().keys() == {"predict tile", "predict embed", "predict heatmap"}
    assert lab.outcome() == undisturbed.outcome
