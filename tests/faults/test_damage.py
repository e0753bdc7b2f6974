"""Each kind of file in a store is deleted, emptied, cut short or has a bit flipped."""

import random
import shutil
from pathlib import Path

import pytest

from tests.faults.damage import DAMAGE, cut, delete, empty, flip, rot
from tests.faults.injection import AtNextWrite, kill
from tests.faults.lab import contents
from tests.support import computed

# A training that is repeated gives the same weights here, so the features stay.
REDONE = {
    "tile": {"tile": 1, "report": 1},
    "encoder": {"pretrain": 1, "report": 1},
    "embed": {"embed": 1},
    "slides": {},
    "feature_set": {},
    "evaluate": {"evaluate": 1, "report": 1},
    "report": {"report": 1},
    "predict": {"predict predict": 1},
    "heatmap": {"predict heatmap": 1},
}


def attempt_of(lab, stage):
    """Returns the folder of one of the stage's outputs. For a stage that has one for each slide, it is S0's."""
    run, predict = lab.results["run"], lab.results["predict"]
    named = [run["tiles"][0], run["features"][0], predict["predictions"], predict["heatmaps"]["new"]]
    named += [run[name] for name in ("encoder", "slides", "feature_set", "predictions", "report")]
    places = (Path(uri).relative_to(lab.store).parts[:3] for uri in named)
    return next((lab.store.joinpath(*place) for place in places if place[0] == stage), None)


def first_of(cases):
    """Returns every case of each list, with all but one marked as slow."""
    return [
        pytest.param(*case, marks=() if at == turn % len(some) else pytest.mark.slow)
        for turn, some in enumerate(cases)
        for at, case in enumerate(some)
    ]


@pytest.mark.parametrize(("stage", "damage"), first_of([[(stage, damage) for damage in DAMAGE] for stage in REDONE]))
def test_a_damaged_output_is_made_again_and_nothing_else(lab, undisturbed, stage, damage):
    rng = random.Random(f"{stage} {damage.__name__}")
    damage(rng.choice(sorted(file for file in attempt_of(lab, stage).rglob("*") if file.is_file())), rng)
    assert lab.all_commands() == REDONE[stage]
    assert lab.outcome() == undisturbed.outcome


@pytest.mark.parametrize("damage", [flip, *(pytest.param(other, marks=pytest.mark.slow) for other in DAMAGE[:3])])
def test_every_kind_of_manifest_damaged_at_once(lab, undisturbed, damage):
    for stage in REDONE:
        damage(attempt_of(lab, stage).with_name("manifest-0.json"), random.Random(stage))
    damage(min(lab.store.glob("pack/*/manifest-0.json")), random.Random(0))
    assert lab.all_commands() == {"pack": 1} | {name: 1 for work in REDONE.values() for name in work}
    assert lab.outcome() == undisturbed.outcome
    assert not any(computed(lab.run().result).values())


@pytest.mark.parametrize(
    ("stage", "name", "reader"),
    [
        ("pack", "pack.parquet", "encoder"),
        ("embed", "features.parquet", "evaluate"),
        ("evaluate", "model/classifier.safetensors", "predict"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("tile", "tiles.parquet", "embed"),
                ("tile", "preview.jpg", "report"),
                ("encoder", "encoder.safetensors", "embed"),
                ("encoder", "encoder.json", "embed"),
                ("encoder", "lineage.json", None),
                ("encoder", "health.parquet", None),
                ("embed", "features.parquet", None),
                ("slides", "slides.parquet", None),
                ("feature_set", "feature_set.json", None),
                ("evaluate", "predictions.parquet", None),
                ("evaluate", "assessment.json", None),
                ("evaluate", "model/model.json", None),
                ("evaluate", "model/encoder.safetensors", None),
                ("evaluate", "model/reference.safetensors", None),
                ("predict", "predictions.csv", None),
                ("heatmap", "summary.jpg", None),
            ]
        ),
    ],
)
def test_silent_corruption_is_caught_when_the_file_is_read_and_the_next_run_repairs_it(
    lab, undisturbed, stage, name, reader
):
    file = (attempt_of(lab, stage) or min(lab.store.glob("pack/*/*/"))) / name
    rot(file, random.Random(name))
    for folder in (lab.out, lab.exported, *([attempt_of(lab, reader)] if reader else [])):
        shutil.rmtree(folder)
    ended = next(ended for command in (lab.run, lab.predict, lab.export) if (ended := command()).status)
    assert f"damaged or edited since it was stored: {file}." in ended.refusal
    redone = REDONE.get(stage, {"pack": 1}).keys()
    assert redone <= lab.all_commands().keys() <= {*redone, *REDONE.get(reader, ()), "report"}
    assert lab.outcome() == undisturbed.outcome


def test_one_run_finds_all_the_corrupted_features(lab, undisturbed):
    files = [Path(uri) for uri in lab.results["run"]["features"][:3]]
    for file in files:
        rot(file, random.Random(0))
    shutil.rmtree(attempt_of(lab, "evaluate"))
    refusal = lab.run().refusal
    assert all(str(file) in refusal for file in files)
    assert lab.all_commands()["embed"] == 3
    assert lab.outcome() == undisturbed.outcome


def test_gc_removes_nothing_while_it_cannot_tell_what_a_kept_model_needs(lab):
    run, before = lab.store / "runs" / lab.results["run"]["run"], contents(lab.store / "embed")
    (run / "collect-0.json").write_bytes(b"")
    assert f"{run}/collect-0.json is damaged" in lab.gc().refusal
    assert contents(lab.store / "embed") == before
    shutil.rmtree(run)
    assert "pack" in lab.gc().result["kinds"]


def test_a_run_whose_model_was_freed_says_so(lab):
    run = lab.results["run"]["run"]
    shutil.rmtree(attempt_of(lab, "evaluate"))
    for words in (("models", "promote", run), ("runs", "compare", run, run)):
        assert f"Repeat run {run}" in lab.cdnet(*words, "--store", lab.store).refusal


def test_a_damaged_encoder_is_not_the_one_that_a_project_keeps(lab, undisturbed):
    rot(attempt_of(lab, "encoder") / "encoder.safetensors", random.Random(0))
    lab.pairs = ("retrain.encoder=never",)
    assert lab.all_commands() == REDONE["encoder"]
    assert lab.outcome() == undisturbed.outcome


def test_notes_in_a_models_card_do_not_stop_it(lab):
    with Path(lab.results["run"]["model"], "MODEL_CARD.md").open("a") as card:
        card.write("Checked on our own slides.")
    for folder in (lab.out, attempt_of(lab, "predict"), lab.store / "embed"):
        shutil.rmtree(folder)
    assert computed(lab.predict().result)["embed"] == 1


def test_a_copied_model_with_a_flipped_bit_is_refused(lab, tmp_path):
    for name in ("classifier.safetensors", "encoder.safetensors", "model.json"):
        model = shutil.copytree(lab.results["run"]["model"], tmp_path / name)
        flip(model / name, random.Random(name))
        assert "damaged" in lab.cdnet("predict", "--model", model, "--slides", lab.new, *lab.options).refusal


def test_gc_keeps_an_encoder_whose_manifest_is_damaged_and_passes_a_damaged_table(lab, undisturbed):
    encoder, model = (attempt_of(lab, stage) for stage in ("encoder", "evaluate"))
    for file in (encoder.with_name("manifest-0.json"), attempt_of(lab, "slides") / "slides.parquet"):
        cut(file, random.Random(0))
    assert "pack" in lab.gc().result["kinds"]
    shutil.rmtree(lab.store / "projects")
    assert "slides" in lab.gc().result["kinds"]
    assert (encoder / "encoder.safetensors").is_file() and (model / "model/model.json").is_file()


@pytest.mark.parametrize("damage", [flip, *(pytest.param(other, marks=pytest.mark.slow) for other in DAMAGE[:3])])
def test_a_damaged_checkpoint_costs_the_steps_since_the_one_before(lab, undisturbed, damage, tmp_path):
    shutil.rmtree(lab.store / "encoder")
    assert lab.run(AtNextWrite(lab.store / "encoder", ("os.link",), kill, tmp_path / "injected")).killed
    damage(max(lab.store.glob("checkpoints/*/*")), random.Random(0))
    assert lab.run().result["work"]["pretrain"] == {"computed": 1, "cached": 0, "resumed_from_step": 1}
    assert lab.outcome() == undisturbed.outcome


@pytest.mark.filterwarnings("ignore:The project's record")
@pytest.mark.parametrize("damage", [flip, delete, *(pytest.param(d, marks=pytest.mark.slow) for d in (empty, cut))])
def test_a_projects_records_are_read_from_their_copies_and_the_small_ones_made_again(lab, undisturbed, damage):
    records = sorted(lab.store.glob("projects/*/*/000000.json"))
    for file in (*records, *lab.store.glob("lineage/*"), *lab.store.glob("dependence/*/*")):
        damage(file, random.Random(0))
    result = lab.run().result
    assert not any(computed(result).values())
    assert len(records) == 2 and all(f"{record} is missing or damaged" in result["stderr"] for record in records)
    assert result["promotion"]["action"] == "unchanged"
    assert lab.outcome() == undisturbed.outcome
    for file in (*lab.store.glob("lineage/*"), *lab.store.glob("dependence/*/*")):
        assert file.read_bytes() == (undisturbed.saved / file.relative_to(undisturbed.folder)).read_bytes()


def test_a_split_that_is_damaged_twice_is_not_assigned_anew(lab):
    for file in lab.store.glob("projects/*/split/*"):
        flip(file, random.Random(0))
    assert "split/000000.json is missing or damaged, and so is its copy" in lab.run().refusal


def test_a_split_that_is_lost_is_not_assigned_anew(lab):
    shutil.rmtree(next(lab.store.glob("projects/*/split")))
    assert "has models, but the record of its split is missing" in lab.run().refusal


@pytest.mark.parametrize("damage", [delete, flip])
def test_lost_known_labels_stop_promotion_until_a_person_decides(lab, damage):
    damage(file := next(lab.store.glob("projects/*/labels/*")), random.Random(0))
    assert str(file) in lab.run().refusal
    assert lab.cdnet("models", "promote", lab.results["run"]["run"], "--store", lab.store).result
    assert not any(computed(lab.run().result).values())


def test_the_damaged_records_of_a_past_run_hold_up_no_other(lab, undisturbed):
    for file in lab.store.glob("runs/**/*.json"):
        cut(file, random.Random(0))
    assert lab.all_commands() == {}
    assert lab.outcome() == undisturbed.outcome
    listing = lab.cdnet("runs", "--store", lab.store).result
    assert [run["command"] for run in listing["runs"]].count("run") == 1
    assert f"Run {undisturbed.results['run']['run']} is not listed. The plan " in listing["stderr"]
