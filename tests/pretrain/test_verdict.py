"""The verdict on a finished pre-training, from made-up health records whose truth is known."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cdnet.artifacts.lineage import Lineage
from cdnet.config.pretrain import PRESETS, PretrainSettings
from cdnet.errors import Refusal
from cdnet.models.description import Description, describe_trained
from cdnet.pretrain.dino import dino_sums
from cdnet.pretrain.verdict import judge
from cdnet.report.figures import pretraining_figures
from tests.pretrain.helpers import health, quick, run

PAPER = PretrainSettings()
TINY = PretrainSettings(**PRESETS["tiny"])
SIMCLR = PretrainSettings(**PRESETS["tiny"] | {"encoder": "simclr@5x"})
WARM = PretrainSettings(warm_start="vit_small_patch16_224.dino")


def record(steps=200, noise=0.02, seed=0, feature_rank=12, **columns):
    """Each column is a constant, or goes in a straight line from a first value to a last. The loss is noisy."""
    lines = {name: np.linspace(*np.broadcast_to(ends, 2), steps) for name, ends in columns.items()}
    lines["loss"] += np.random.default_rng(seed).normal(0, noise, steps)
    if "teacher_entropy" in lines:
        lines["kl"] = lines["loss"] - lines["teacher_entropy"]
    lines |= {"step": np.arange(steps) + 1, "feature_rank": np.full(steps, feature_rank)}
    return pa.table(lines).to_pylist()


@pytest.mark.parametrize(
    ("settings", "rows", "outcome", "words"),
    [
        (PAPER, record(steps=1000, loss=(10.7, 3), chance=(10.8, 8), teacher_entropy=(9, 2)), "learnt", "scores 8."),
        (TINY, record(loss=(2, 3), chance=(2, 4), teacher_entropy=(1, 2)), "learnt", "learnt"),  # The loss may rise.
        (TINY, record(loss=(4, 1.6), chance=(3, 1.5), teacher_entropy=0.3), "no better", "than chance"),
        (WARM, record(loss=8, chance=9, teacher_entropy=7), "no better", "than those of vit_small"),
        (TINY, record(loss=(5.5, 5.54), chance=5.3, teacher_entropy=5), "collapsed", "an even guess scores 5.55"),
        (PAPER, record(loss=0.02, chance=0.01, teacher_entropy=0.005), "collapsed", "nearly the same output"),
        (TINY, record(loss=(4, 1), chance=2, teacher_entropy=0.1, feature_rank=1.1), "collapsed", "rank is 1.1"),
        (TINY, record(steps=19, loss=(4, 1), chance=3, teacher_entropy=0.1), "too short", "only 19 steps"),
        (SIMCLR, record(loss=(3.3, 2)), "learnt", "scores 3.43"),
        (SIMCLR, record(loss=(3.03, 3), noise=0), "no better", "than it began"),
        (SIMCLR, record(loss=math.log(31)), "collapsed", "simclr_learning_rate"),
        # Release 0.3.0 did not record chance.
        (TINY, record(loss=5.54, teacher_entropy=5), "collapsed", "ended at 5.5"),
        (TINY, record(loss=2.01, teacher_entropy=2), "collapsed", "nearly the same output"),
        (TINY, record(loss=(4, 1.6), teacher_entropy=0.3), "unknown", "an earlier release"),
    ],
)
def test_the_verdict(settings, rows, outcome, words):
    verdict = judge(rows, settings)
    assert verdict.outcome == outcome
    assert words in verdict.text
    assert verdict.is_warning == ("--encoder" in verdict.text) == (outcome not in ("learnt", "unknown"))


def test_noise_between_batches_is_seldom_taken_for_learning():
    records = (record(20, noise=0.3, seed=seed, loss=2, chance=3, teacher_entropy=1) for seed in range(200))
    assert sum(judge(rows, TINY).outcome == "learnt" for rows in records) <= 4


def test_the_recorded_chance_is_the_loss_of_the_best_blind_student(packs, tmp_path, monkeypatch, no_gpus):
    blind_losses = []

    def also_blind(student, teacher, centre, temperatures):
        sums = dino_sums(student, teacher, centre, temperatures)
        best = (sums["mean_target"].clamp(min=1e-30).log() * temperatures[0]).expand_as(student)
        blind_losses.append(dino_sums(best, teacher, centre, temperatures)["loss"].item() / student.shape[1])
        return sums

    monkeypatch.setattr("cdnet.pretrain.dino.dino_sums", also_blind)
    run(packs, quick(max_steps=3), tmp_path)
    assert health(tmp_path)["chance"] == pytest.approx(blind_losses, abs=1e-3)


def test_an_old_encoders_folder_is_judged_and_what_is_made_from_it_keeps_the_warning(tmp_path):
    pq.write_table(pa.Table.from_pylist(record(loss=5.54, teacher_entropy=5)), tmp_path / "health.parquet")
    description = tmp_path / "encoder.json"
    description.write_text(Description(parts=[describe_trained(TINY)]).model_dump_json())
    lineage = Lineage.at(str(tmp_path))
    [warning] = lineage.unlearnt
    assert warning.startswith("Pre-training of cdnet-regions collapsed")

    (fusion := tmp_path / "fusion").mkdir()
    Lineage.union([Lineage(), lineage, lineage]).save(fusion)
    assert Lineage.at(str(fusion)).unlearnt == [warning]

    description.write_text("{}")
    with pytest.raises(Refusal, match=r"encoder\.json of the encoder .* is damaged"):
        Lineage.at(str(tmp_path))


@pytest.mark.parametrize("columns", [{"chance": 2}, {}])
@pytest.mark.charts
def test_the_loss_chart_shows_chance_if_it_was_recorded(columns):
    rows = [{"step": step, "loss": 1 / step, **columns} for step in (1, 2, 3)]
    assert (b"Guessing" in dict(pretraining_figures(rows))["pretraining-loss"].svg()) == bool(columns)
