"""What each release stored still opens, and means the same."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import cdnet as library
from cdnet.checkpoints import Checkpoints
from cdnet.cluster.schedules import Choices
from cdnet.exchange.layouts import origin
from cdnet.mil import classifier_file
from cdnet.mil.reference import Reference
from cdnet.models.description import TRANSFORMER_SIZES
from cdnet.pretrain.packs import Packs
from cdnet.slides.mask import SlideMask
from cdnet.store.edits import load_edits
from cdnet.store.outputs import open_storage
from cdnet.store.tables import read_table
from tests.released import formats
from tests.released.make import BAG, COHORT, EDITED, EDITS, LABELS, POOLING, SIZE, STUDY, cdnet
from tests.support import by_slide, computed, rows

SAMPLES = sorted(path.name.removesuffix(".tar.xz") for path in Path(__file__).parent.glob("*.tar.xz"))
FIRST = {"finished": "", "unfinished": "--set pretrain.seed=1"}
"""The options of 0.1.0's two pre-trainings. Later samples name their own."""
STALE = {"0.1.0", "0.2.0", "0.3.0"}
"""Releases whose tile indices and features are made again, since they did not judge patches."""
RETILED = {"0.1.0": ["s2"]}
"""Slides whose tiles are no longer the same. This one has a blue spot, of which more now counts as ink."""

since_0_2 = pytest.mark.parametrize("old", SAMPLES[1:], indirect=True)


def unpack(sample, folder):
    with tarfile.open(Path(__file__).with_name(f"{sample}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture(params=SAMPLES)
def old(request, tmp_path, monkeypatch):
    """The release's results, with its store and slides in the working folder."""
    unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    results = json.loads(Path("result.json").read_text().replace("@/", f"{tmp_path}/"))
    return FIRST | results | {"retiled": RETILED.get(request.param, []), "stale": request.param in STALE}


def files_with_formats(folder):
    return [(path, found) for path in sorted(folder.rglob("*")) if (found := formats.format_of(path))]


def holds(now, then):
    """Whether nothing is lost or changed. A mapping may have gained keys."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_every_format_that_is_written_today_has_a_sample(tmp_path):
    unlisted = [m.__name__ for m in formats.modules() if hasattr(m, "check_version") and m not in formats.OWN_VERSIONS]
    assert not unlisted, "Add their formats to tests/released/formats.py."
    for sample in SAMPLES:
        unpack(sample, tmp_path / sample)
    missing = formats.written_today() - {found for _, found in files_with_formats(tmp_path)}
    assert not missing, "Store this version's sample with tests/released/make.py."


def test_every_file_opens_whole(old):
    for path, (name, version) in files_with_formats(Path()):
        if kind := formats.record_kinds().get(name):
            again = json.loads(kind.load(path).dump())
            stored = json.loads(path.read_bytes())
            stored.pop("checksum", None)  # Loading has checked it, and a new field changes it.
            assert version < kind.VERSION or holds(again, stored), path
        elif name.startswith("table"):
            assert read_table(path).equals(pq.read_table(path))
        elif name.startswith("classifier"):
            ensemble = classifier_file.load(path)
            assert np.isfinite(ensemble.score(np.ones((2, ensemble.width), np.float32)).logits).all()
        else:
            assert _OPENS[name](path), path


_OPENS = {
    "edits": lambda path: load_edits(open_storage(str(path.parents[2])), [EDITED]) == {"s1": EDITS},
    "mask": lambda path: SlideMask.load(path).tissue.size,
    "cdnet-encoder": lambda path: library.load_encoder(path.parent).width,
    "cdnet-pack": lambda path: [Packs([path]).read(0)] == pq.read_table(path).sort_by("x")["jpeg"].to_pylist()[:1],
    "cdnet-health": lambda path: pq.read_table(path)["loss"],
    "cdnet-checkpoint": lambda path: Checkpoints(path.parent, path.name.partition("-")[0]).newest(),
    "cdnet schedule": lambda path: holds(
        Choices.model_validate_json(text := path.read_text()).model_dump(), json.loads(text)
    ),
    "reference": Reference.load,
    "export": lambda path: origin(path) or path.parent.name == "patches",
}


def test_stale_tiles_and_features_are_made_again_and_its_encoder_is_found_again(old):
    trained = cdnet(f"pretrain {COHORT} {old['finished']}")
    embedded = cdnet(f"embed --slides slides --encoder {trained['encoder']}")
    again = 8 if old["stale"] else 0
    assert computed(trained) == {"tile": again, "pack": 0, "pretrain": 0}
    assert computed(embedded) == {"tile": 0, "embed": again}
    assert len(set(old["features"]) - set(embedded["features"])) == again


def test_its_encoders_give_the_same_features(old):
    for made in old.get("study", {"rows": [old]})["rows"]:
        bag, encoder = library.read_features(made["feature_set"], "s1"), library.load_encoder(made["encoder"])
        [tiles] = library.read_tiles("slides/s1.svs", bag.xy[:: encoder.grid**2])  # Every patch of s1 is tissue.
        np.testing.assert_allclose(encoder.embed(tiles).flatten(0, 1), bag.features, atol=0.03)


def test_its_model_gives_the_same_probabilities(old):
    now = by_slide(cdnet(f"predict --model {old['model']} {COHORT} --set predict.heatmaps=false")["predictions"])
    tested = [row for row in rows(old["predictions"]) if row["split"] == "test"]
    same = [row for row in tested if row["slide_id"] not in old["retiled"]]
    assert [now[row["slide_id"]]["p_a"] for row in same] == pytest.approx([row["p_a"] for row in same], abs=1e-4)
    assert same and len(tested) == 2 and [now[row["slide_id"]]["split"] for row in tested] == ["test", "test"]


def test_its_feature_set_is_evaluated_on_the_same_split(old):
    now = cdnet(f"evaluate --features {old['feature_set']} {LABELS}")
    splits = [{row["slide_id"]: row["split"] for row in rows(result["predictions"])} for result in (old, now)]
    assert splits[0] == splits[1] and "No test patient was among" in Path(now["report"]).read_text()


@pytest.mark.parametrize("old", ["0.3.0"], indirect=True)
def test_features_with_unjudged_patches_serve_only_a_model_that_learnt_from_such(old):
    def predict(model):
        return cdnet(f"predict --model {model} --features {old['feature_set']} --set predict.heatmaps=false")

    on_old = cdnet(f"evaluate --features {old['feature_set']} {LABELS} {POOLING}")["model"]
    assert "Embed the slides again" in Path(on_old, "MODEL_CARD.md").read_text()
    assert [len(rows(predict(model)["predictions"])) for model in (old["model"], on_old)] == [8, 8]

    features = cdnet(f"embed --slides slides --encoder {old['model']}")["feature_set"]
    on_new = cdnet(f"evaluate --features {features} {LABELS} {POOLING}")["model"]
    assert "Embed the slides again" not in Path(on_new, "MODEL_CARD.md").read_text()
    with pytest.raises(library.Refusal, match="learnt from tissue only"):
        predict(on_new)


def test_its_checkpoint_resumes_on_its_packs(old, monkeypatch):
    monkeypatch.setitem(TRANSFORMER_SIZES, "tiny", SIZE)
    work = cdnet(f"pretrain {COHORT} {old['unfinished']}")["work"]
    assert work["pack"]["computed"] == 0 and work["pretrain"]["resumed_from_step"] > 0


def test_its_runs_are_listed_and_gc_keeps_its_split_and_model(old):
    listed = cdnet("runs --last 100")["runs"]
    assert old["run"] in {run["run"] for run in listed}
    assert holds(listed, old.get("runs", listed))
    assert cdnet("gc --delete --days 0")["deleted"]
    assert list(Path().glob("store/projects/*/split/*.json")) and library.load_encoder(old["model"])


@since_0_2
def test_each_kind_of_classifier_gives_the_same_logits(old):
    for name, logits in old["logits"].items():
        ensemble = classifier_file.load(Path(f"classifiers/{name}.safetensors"))
        assert ensemble.score(BAG).logits == pytest.approx(logits, rel=1e-4)


@since_0_2
def test_its_promotions_stand_and_go_on(old):
    assert holds(cdnet("models"), old["models"])
    assert cdnet(f"models promote {old['refused']['run']}")["projects"][0]["in_use"] == old["refused"]["model"]
    assert cdnet("models rollback")["projects"][0]["in_use"] == old["model"]
    assert cdnet(f"runs compare {old['run']} {old['refused']['run']}")["shared_test_patients"] == 2


@since_0_2
def test_its_model_in_use_repeats_its_prediction(old):
    now = cdnet("predict --slides slides/s1.svs --set predict.top_tiles=0")
    assert now["model"] == old["model"] and now["heatmaps"].keys() == {"s1"}
    assert computed(now)["embed"] == int(old["stale"])
    assert any("most-attended patches are not checked" in text for text in now["unchecked"]) == old["stale"]
    [row], [then] = rows(now["predictions"]), rows(old["predicted"]["predictions"])
    for column, value in then.items():
        # The features are made again, and another CPU rounds differently.
        assert row[column] == (pytest.approx(value, rel=1e-3) if isinstance(value, float) else value), column


@since_0_2
@pytest.mark.parametrize("layout", ["clam", "trident", "stamp"])
def test_its_model_of_imported_features_reads_its_exports(old, layout):
    now = by_slide(cdnet(f"predict --model {old['imported']['model']} --features {layout} {POOLING}")["predictions"])
    tested = [row for row in rows(old["imported"]["predictions"]) if row["split"] == "test"]
    assert [now[row["slide_id"]]["p_a"] for row in tested] == pytest.approx([row["p_a"] for row in tested], abs=1e-4)
    assert len(now) == 8 and len(tested) == 2


@since_0_2
def test_its_study_is_shown_and_its_pretraining_is_found_again(old):
    assert cdnet(f"runs show {old['study']['run']}")["table"] == old["study"]["table"]
    assert computed(cdnet("tile --slides slides"))["tile"] == (8 if old["stale"] else 0)
    left = computed(cdnet(f"{STUDY} --dry-run")["dry_run"])
    assert left["tile"] == left["pretrain"] == 0
