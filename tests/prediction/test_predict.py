"""`cdnet predict`: its tables, its flags and its refusals."""

import json
import shutil
from pathlib import Path

import h5py
import pytest
from markdown_it import MarkdownIt
from PIL import Image

import cdnet
from cdnet.artifacts import run_features
from cdnet.mil.networks.dsmil import Dsmil
from tests.prediction.planting import CLASSES, command, picture, read_csv
from tests.slides.drawing import glass, write_slide
from tests.support import write_bags, write_sheet

P = f"p_{CLASSES[1]}"
NO_HEAT_MAPS = {"predict.heatmaps": False}


def by_slide(table):
    return {row["slide_id"]: row for row in table.to_pylist()}


@pytest.fixture(scope="module")
def odd(study, tmp_path_factory):
    """The printed result for slides that a model should not be trusted on, and one that it should."""
    home = tmp_path_factory.mktemp("odd")
    (slides := home / "slides").mkdir()
    write_slide(slides / "=1+1.svs", picture(3, 2, [(1, 1)], seed=50), levels=(1, 16))
    write_slide(slides / "007.svs", picture(1, 1, seed=51))
    write_slide(slides / "brown.svs", picture(2, 2, colour=(170, 120, 70)))
    write_slide(slides / "glass.svs", glass(1792))
    (slides / "cut.svs").write_bytes(b"II*\0")
    patients = {"=1+1": "@A", "007": "B", "brown": "B", "glass": "C", "cut": "@A"}
    sheet = write_sheet(home / "sheet.csv", [("slide_id", "patient_id"), *patients.items()])
    given = ("predict", "--model", study.model, "--slides", slides, "--labels", sheet, "--store", home / "store")
    return given, json.loads(command(*given, "--out", home / "out", "--json").stdout)


def test_a_copied_model_repeats_its_test_probabilities_on_renamed_slides(study, tmp_path):
    model = shutil.copytree(study.model, tmp_path / "model")
    tested = [row for row in study.evaluated.predictions.to_pylist() if row["split"] == "test"]
    copies = [
        shutil.copy(study.home / f"slides/{r['slide_id']}.svs", tmp_path / f"new {r['slide_id']}.svs") for r in tested
    ]
    result = cdnet.predict(model, copies, store=tmp_path / "store", settings=NO_HEAT_MAPS)
    found = by_slide(result.predictions)
    assert [found[f"new {row['slide_id']}"][P] for row in tested] == pytest.approx([r[P] for r in tested], abs=1e-5)
    assert {row["split"] for row in found.values()} == {"new"}
    assert result.flagged == {}
    assert "heatmaps" not in result.json


def test_each_flag_gives_its_reason_and_every_slide_is_in_the_sheet(odd):
    _, result = odd
    sheet = {row["slide_id"]: row for row in read_csv(result["predictions_csv"])}
    assert sheet.keys() == {"'=1+1", "007", "brown", "glass", "cut"}
    assert (sheet["'=1+1"]["flagged"], sheet["'=1+1"]["predicted"]) == ("False", f"'{CLASSES[1]}")
    assert sheet["007"]["reason"].startswith("too little tissue: 1 tile, below the minimum of 3")
    assert "far from the training cohort" in sheet["brown"]["reason"]
    assert (sheet["glass"]["reason"], sheet["glass"][P]) == ("not scored: no tissue found.", "")
    assert sheet["cut"]["reason"].startswith("not scored: unreadable")
    assert result["flagged"].keys() == {"007", "brown", "glass", "cut"}

    table = by_slide(cdnet.Result(result).predictions)
    assert table.keys() == result["heatmaps"].keys() == {"=1+1", "007", "brown"}
    assert [name for name in table if table[name]["little_tissue"]] == ["007"]
    assert table["brown"]["unfamiliar"]
    patients = {row["patient_id"]: row for row in read_csv(result["patient_predictions_csv"])}
    assert {name: row["n_slides"] for name, row in patients.items()} == {"'@A": "1", "B": "2", "C": "0"}
    assert float(patients["B"][P]) == pytest.approx(max(table["007"][P], table["brown"][P]))
    assert patients["'@A"]["reason"].startswith("cut: not scored")


def test_a_lost_slide_flags_its_patient_when_stored_features_are_given(study, odd, tmp_path):
    given, result = odd
    again = cdnet.predict(
        study.model, features=result["feature_set"], labels=given[6], store=tmp_path, settings=NO_HEAT_MAPS
    )
    assert read_csv(again.json["patient_predictions_csv"]) == read_csv(result["patient_predictions_csv"])


def test_a_peers_file_with_no_tiles_gets_a_row(study, tmp_path):
    bag = cdnet.read_features(study.feature_set, "s00")
    (folder := tmp_path / "h5_files").mkdir()
    for name, rows in (("TCGA-05-4244-01Z-00-DX1", 6), ("TCGA-05-4244-01Z-00-DX2", 0)):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = bag.features[:rows], bag.xy[:rows]
    result = cdnet.predict(study.model, features=folder, store=tmp_path / "store")
    assert [row["n_tiles"] for row in read_csv(result.json["predictions_csv"])] == ["6", "0"]
    assert result.patients["reason"].to_pylist() == ["TCGA-05-4244-01Z-00-DX2: not scored: its features have no tiles."]


def test_normal_and_frozen_slides_do_not_count_towards_their_patient(study, tmp_path):
    one, two, three = (f"TCGA-05-000{n}" for n in (1, 2, 3))
    names = [f"{one}-01Z-00-DX1", f"{one}-11A-01-TS1", f"{one}-01A-01-BS1", f"{two}-01A-01-TS1", f"{three}-11A-01-TS1"]
    bags = [cdnet.read_features(study.feature_set, f"s{n:02}").features for n in (1, 0, 2, 3, 4, 5, 6)]
    bags[1] = bags[1][:1]  # flagged
    features = write_bags(tmp_path / "f.parquet", dict(zip([*names, "a", "b"], bags, strict=True)))
    rows = [("slide_id", "patient_id", "Sample Type"), ("a", "X", "Primary Tumor"), ("b", "X", "Solid Tissue Normal")]
    given = {"features": features, "labels": write_sheet(tmp_path / "l.csv", rows), "store": tmp_path / "store"}
    result = cdnet.predict(study.model, **given)
    slides = by_slide(result.predictions)
    assert [slides[name]["set_aside"] for name in names] == [None, "normal-tissue", "frozen", None, "normal-tissue"]
    assert [(row["patient_id"], row[P], row["flagged"]) for row in result.patients.to_pylist()] == [
        (patient, slides[name][P], False) for patient, name in ((one, names[0]), (two, names[3]), ("X", "a"))
    ]
    lacking = next(row for row in read_csv(result.json["patient_predictions_csv"]) if row["patient_id"] == three)
    assert (lacking["predicted"], lacking["reason"]) == ("", "not scored: no usable tumour slide")
    kept = cdnet.predict(study.model, **given, settings={"cohort.keep_frozen": True})
    assert kept.patients["n_slides"].to_pylist() == [2, 1, 1]


def test_a_model_that_learnt_within_regions_flags_a_slide_that_is_read_whole(study, tmp_path):
    (regions := tmp_path / "regions").mkdir()
    outline = {"type": "Polygon", "coordinates": [[(896, 0), (1792, 0), (1792, 896), (896, 896), (896, 0)]]}
    for n in range(8):
        (regions / f"s{n:02}.geojson").write_text(json.dumps({"type": "Feature", "geometry": outline}))
    options = {"store": tmp_path / "store", "settings": NO_HEAT_MAPS | {"cohort.regions": regions, "mil.epochs": 1}}
    slides = sorted(study.home.glob("slides/*"))[:9]
    features = cdnet.embed(slides, study.model, **options).feature_set
    model = cdnet.evaluate(features, study.labels, **options).model
    assert "trained on annotated regions" in Path(model, "MODEL_CARD.md").read_text()
    result = cdnet.predict(model, slides[-2:], **options)
    assert result.predictions["whole_slide"].to_pylist() == [False, True]
    assert "the model was trained on annotated regions" in result.flagged["s08"]
    loose = cdnet.predict(model, features=result.json["features"][0], **options)
    assert loose.predictions["whole_slide"].to_pylist() == [None]
    assert "annotated regions" in loose.json["unchecked"][-1]


def test_each_bag_is_scored_once_in_whatever_file_it_lies(study, tmp_path, monkeypatch):
    tested = {row["slide_id"]: row[P] for row in study.evaluated.predictions.to_pylist() if row["split"] == "test"}
    (folder := tmp_path / "features").mkdir()
    for n in range(3):
        names = [*tested][::-1][n::3]
        write_bags(
            folder / f"{n}.parquet", {name: cdnet.read_features(study.feature_set, name).features for name in names}
        )
    monkeypatch.setattr(run_features, "_FILES_AT_ONCE", 2)
    passes, forward = [], Dsmil.__call__
    monkeypatch.setattr(Dsmil, "__call__", lambda *arguments: passes.append(1) or forward(*arguments))
    found = cdnet.predict(study.model, features=folder, store=tmp_path / "store").predictions
    assert {name: row[P] for name, row in by_slide(found).items()} == pytest.approx(tested)
    assert len(passes) == len(tested)


def test_results_are_gathered_cached_and_never_overwritten(odd):
    given, result = odd
    out = Path(result["out"])
    assert (out / "predictions.csv").read_bytes() == Path(result["predictions_csv"]).read_bytes()
    assert (out / "heatmaps/=1+1/summary.jpg").is_file()
    with pytest.raises(cdnet.Refusal, match="already holds predictions"):
        command(*given, "--out", out)
    assert {work["computed"] for work in json.loads(command(*given, "--json").stdout)["work"].values()} == {0}
    printed = command(*given, "--set", "predict.min_tiles=7", "--set", "predict.heatmaps=false").stdout
    assert f"=1+1   {CLASSES[1]} (p " in printed
    assert "FLAGGED, too little tissue: 6 tiles" in printed


def test_a_model_of_the_first_release_predicts_and_says_what_it_cannot_check(study, odd, tmp_path, capsys):
    old = shutil.copytree(study.model, tmp_path / "old", ignore=shutil.ignore_patterns("reference*", "*.md", "config*"))
    for _ in ("computed", "cached"):
        result = cdnet.predict(old, features=odd[1]["feature_set"], store=tmp_path / "store", settings=NO_HEAT_MAPS)
        assert "not checked for too little tissue or for unfamiliar features" in capsys.readouterr().err
        assert len(result.json["unchecked"]) == 1
    assert result.predictions[P] == cdnet.Result(odd[1]).predictions[P]
    assert result.predictions["unfamiliar"].null_count == result.predictions["little_tissue"].null_count == 3
    (old / "reference.safetensors").write_bytes(b"cut")
    with pytest.raises(cdnet.Refusal, match=r"reference .* is damaged"):
        cdnet.predict(old, features=odd[1]["feature_set"], store=tmp_path / "store")


def test_features_that_the_model_cannot_read_are_refused(study, tmp_path):
    slide, options = study.home / "slides/s00.svs", {"store": study.store}
    with pytest.raises(cdnet.Refusal, match="Another encoder"):
        cdnet.predict(study.model, features=cdnet.embed(slide, study.vit, **options).feature_set, **options)
    finer = cdnet.embed(slide, study.model, settings={"tiling.min_tissue": 0.9}, **options).feature_set
    with pytest.raises(cdnet.Refusal, match=r"tiling\.min_tissue=0\.15"):
        cdnet.predict(study.model, features=finer, **options)
    for name, datasets in (("h5_files", ("features", "coords")), ("patches", ("coords",))):
        (tmp_path / "clam" / name).mkdir(parents=True)
        with h5py.File(tmp_path / f"clam/{name}/a.h5", "w") as file:
            file.update({dataset: [[0, 0]] for dataset in datasets})
            file["coords"].attrs["patch_size"] = 256
    with pytest.raises(cdnet.Refusal, match=r"Another encoder.*another tool's"):
        cdnet.predict(study.model, features=tmp_path / "clam", **options)
    narrow = write_bags(tmp_path / "narrow.parquet", {"a": cdnet.read_features(finer, "s00").features[:, :5]})
    with pytest.raises(cdnet.Refusal, match="takes 96 features for each patch, and these have 5"):
        cdnet.predict(study.model, features=narrow, **options)
    with pytest.raises(cdnet.Refusal, match=r"either slides .* or features"):
        command("predict", "--model", study.model)


def test_the_card_states_the_test_and_keeps_labels_as_text(study):
    card = Path(study.model, "MODEL_CARD.md").read_text()
    page = MarkdownIt("js-default", {"html": True}).render(card)
    assert str(study.evaluated.metrics["auc"]) in card
    assert '<td>=1+1 &lt;b&gt;|tumour</td>\n<td style="text-align:right">8</td>' in page
    assert "<b>" not in page
    assert "p00" not in card


def test_figure_2_shows_each_encoder_beside_the_tiles(study, tmp_path):
    given = ("attention", "--encoder", study.model, "--encoder", study.vit, "--slide", study.home / "slides/s01.svs")
    command(*given, "--out", tmp_path / "chosen.jpg")
    command(*given, "--at", "896, 0", "--heads", "--out", tmp_path / "heads.jpg")
    panels = [tuple(side // 464 for side in Image.open(tmp_path / f"{n}.jpg").size) for n in ("chosen", "heads")]
    assert panels == [(3, 3), (9, 1)]
    with pytest.raises(cdnet.Refusal, match="off the slide"):
        command(*given, "--at", "90000,0", "--out", tmp_path / "none.jpg")
    for out in ("gs://bucket/a.jpg", tmp_path / "a.png", tmp_path / "absent/a.jpg"):
        with pytest.raises(cdnet.Refusal, match="--out must name"):
            command(*given, "--out", out)


def test_the_model_the_slides_and_the_store_may_lie_in_a_bucket(study, gcs, tmp_path):
    root = gcs.bucket()
    gcs.upload(Path(study.model), f"{root}/model")
    gcs.put(f"{root}/slides/a.svs", (study.home / "slides/s01.svs").read_bytes())
    first = cdnet.predict(f"{root}/model", f"{root}/slides", store=f"{root}/store")
    settings = {"predict.out": tmp_path / "out", "predict.top_tiles": 1}
    again = cdnet.predict(f"{root}/model", features=first.feature_set, store=f"{root}/store", settings=settings)
    assert again.predictions["predicted"].to_pylist() == [CLASSES[1]]
    assert first.heatmaps["a"].startswith(root)
    assert [file.name for file in tmp_path.glob("out/heatmaps/a/top*")] == ["top1-x896-y0.jpg"]


def test_a_blank_slide_alone_gets_a_row_and_no_prediction(study, odd, tmp_path):
    printed = command("predict", "--model", study.model, "--slides", odd[0][4] / "glass.svs", "--store", tmp_path)
    assert "1 slide could not be scored" in printed.stdout
    (sheet,) = tmp_path.glob("predict/*/*/predictions.csv")
    assert [(row["slide_id"], row["little_tissue"]) for row in read_csv(sheet)] == [("glass", "True")]
