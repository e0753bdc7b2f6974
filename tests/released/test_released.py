"""What each release stored still opens, and means the same."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import cdnet
from cdnet.cli.main import app
from cdnet.models.description import TRANSFORMER_SIZES
from tests.released.make import SIZE, UNFINISHED, carry_out
from tests.support import by_slide, computed, rows


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name[:7])
def old(request, tmp_path):
    """The release's last result, with its store and slides in `tmp_path`."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    result = json.loads((tmp_path / "result.json").read_text().replace("@/", f"{tmp_path}/"))
    return result | {"given": {"slides": [str(tmp_path / "slides")], "labels": str(tmp_path / "slides/labels.csv")}}


def test_its_indices_encoder_and_features_are_found_again(old, tmp_path):
    trained = carry_out(tmp_path, "pretrain", **old["given"])
    embedded = carry_out(tmp_path, "embed", slides=old["given"]["slides"], encoders=[trained["encoder"]])
    assert {*computed(trained).values(), *computed(embedded).values()} == {0}
    assert (embedded["tiles"], embedded["features"]) == (old["tiles"], old["features"])


def test_its_encoder_gives_the_same_features(old, tmp_path):
    table = rows(old["features"][0])
    [tiles] = cdnet.read_tiles(tmp_path / f"slides/{table[0]['slide_id']}.svs", [(r["x"], r["y"]) for r in table])
    features = cdnet.load_encoder(old["encoder"]).embed(tiles).flatten(0, 1)
    np.testing.assert_allclose(features, [row["features"] for row in table], atol=0.03)


def test_its_model_gives_the_same_probabilities(old, tmp_path):
    now = by_slide(carry_out(tmp_path, "predict", model=old["model"], **old["given"])["predictions"])
    tested = [row for row in rows(old["predictions"]) if row["split"] == "test"]
    assert [now[row["slide_id"]]["p_a"] for row in tested] == pytest.approx([row["p_a"] for row in tested], abs=1e-4)
    assert len(tested) == 2 and [now[row["slide_id"]]["split"] for row in tested] == ["test", "test"]


def test_its_feature_set_is_evaluated_on_the_same_split(old, tmp_path):
    now = carry_out(tmp_path, "evaluate", features=old["feature_set"], labels=old["given"]["labels"])
    sides = [{row["slide_id"]: row["split"] for row in rows(result["predictions"])} for result in (old, now)]
    assert sides[0] == sides[1] and "No test patient was among" in Path(now["report"]).read_text()


def test_its_checkpoint_resumes_on_its_packs(old, tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSFORMER_SIZES, "tiny", SIZE)
    work = carry_out(tmp_path, "pretrain", UNFINISHED, **old["given"])["work"]
    assert work["pack"]["computed"] == 0 and work["pretrain"]["resumed_from_step"] > 0


def test_its_runs_are_listed_and_gc_keeps_its_split(old, tmp_path):
    store = ("--store", str(tmp_path / "store"))
    assert old["run"] in CliRunner().invoke(app, ["runs", *store]).stdout
    assert CliRunner().invoke(app, ["gc", *store, "--delete", "--days", "0"]).exit_code == 0
    assert list(tmp_path.glob("store/projects/*/split/*.json"))
