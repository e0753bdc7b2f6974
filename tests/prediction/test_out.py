"""`--out`: what a run writes, what it may replace, and how its pictures read."""

import shutil
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

import cdnet
from cdnet.api import tile
from cdnet.cli.summary import summary
from cdnet.report import figures, plots
from cdnet.report.annotated_map import annotated_map
from cdnet.report.file_names import file_names
from cdnet.report.gallery import gallery_pages
from cdnet.report.scales import attention_scale
from cdnet.report.tile_map import PatchMap, PatchScores
from cdnet.statistics.estimate import Estimate
from cdnet.store.out_folder import OutFolder
from cdnet.store.uris import local_path
from tests.prediction.planting import CLASSES, QUICK, command, read_csv
from tests.support import write_bags, write_sheet

FROM_PREVIEWS = QUICK | {"settings": QUICK["settings"] | {"predict.top_tiles": 0}}


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != ".cdnet-out"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def evaluate(study, out, **more):
    return cdnet.evaluate(study.feature_set, study.labels, store=study.store, out=out, **FROM_PREVIEWS, **more)


@pytest.fixture(scope="module")
def saved(study, tmp_path_factory):
    return evaluate(study, tmp_path_factory.mktemp("saved") / "out")


def test_a_run_writes_its_results_under_readable_names(saved):
    out = Path(saved.out)
    assert (out / "report.html").read_bytes() == Path(saved.report).read_bytes()
    assert contents(out / "model") == contents(saved.model)
    predictions = read_csv(out / "predictions.csv")
    assert {row["label"] for row in predictions} == {CLASSES[0], f"'{CLASSES[1]}"}
    tested = {row["slide_id"] for row in predictions if row["split"] == "test"}
    assert {path.parent.name for path in out.glob("heatmaps/*/attention.jpg")} == tested
    assert len(list(out.glob("masks/*.jpg"))) == len(read_csv(out / "slides.csv")) == 20

    rows = [row for row in read_csv(out / "metrics.csv") if (row["metric"], row["group"]) == ("auc", "all")]
    scores = {(row["method"], row["split"], row["unit"]): row for row in rows}
    for method, key in (("model", "metrics"), ("colour alone", "colour_alone")):
        row = scores[method, "test", "slide"]
        assert [float(row[name]) for name in ("value", "ci_low", "ci_high")] == [*saved.json[key]["auc"].values()]
    lines = list(summary(saved.json))
    assert f"Model        {out}/model" in lines and not any(saved.report in line for line in lines)


def test_a_second_run_draws_and_copies_nothing(study, saved, monkeypatch):
    monkeypatch.setattr(plots, "save", None)
    before = {path: path.stat().st_ino for path in Path(saved.out).rglob("*")}
    evaluate(study, saved.out)
    assert {path: path.stat().st_ino for path in Path(saved.out).rglob("*")} == before


def test_a_past_run_gives_the_same_folder_even_from_a_moved_store(study, saved, tmp_path):
    study.store.rename(tmp_path / "moved")
    try:
        command("runs", "export", saved.json["run"], "--store", tmp_path / "moved", "--out", tmp_path / "out")
    finally:
        (tmp_path / "moved").rename(study.store)
    assert contents(tmp_path / "out") == contents(saved.out)


def test_a_bad_folder_is_refused_before_any_work(saved, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "own/masks").mkdir(parents=True)
    (tmp_path / "own/masks/mine.png").touch()
    (shutil.copytree(saved.out, tmp_path / "edited") / "metrics.csv").write_text("mine")
    causes = {
        "": "is empty",
        tmp_path / "file": "is a file",
        tmp_path / "file/below": "Not a directory",
        tmp_path / "store/results": "with the store",
        tmp_path / "own": "masks/mine.png, which cdnet has no record",
        tmp_path / "edited": "metrics.csv changed",
        saved.out: "holds the results of `cdnet evaluate`",
    }
    for out, cause in causes.items():
        with pytest.raises(cdnet.Refusal, match=cause):
            tile("not looked for", store=tmp_path / "store", out=out)
    assert not (tmp_path / "store").exists()


def test_the_gallery_is_written_even_if_too_many_slides_fail_and_is_not_taken_for_slides(study, tmp_path):
    shutil.copy(study.home / "slides/s00.svs", tmp_path / "a #1%.svs")
    for name in ("x.svs", "y.svs"):
        (tmp_path / name).write_text(name)
    for _ in range(2):
        with pytest.raises(cdnet.Refusal, match="2 of 3 slides failed"):
            tile(tmp_path, store=study.store, out=tmp_path / "out")
    page = (tmp_path / "out/masks/index.html").read_text()
    assert page.index("<b>y</b>") < page.index("<b>a #1%</b>")
    assert (tmp_path / "out/masks" / unquote(page.partition(' src="')[2].partition('"')[0])).is_file()


def test_a_gallery_has_pages_and_keeps_ids_as_text():
    slides = [{"slide_id": f"<i>{n}", "status": "ok", "note": None, "n_tiles": 1} for n in range(401)]
    pages = dict(gallery_pages(slides, {}))
    assert [page.count(b"<figure>") for page in pages.values()] == [200, 200, 1]
    assert b'href="page-3.html"' in pages["index.html"] and b"<i>" not in pages["index.html"]


@pytest.mark.parametrize("kind", ["targets", "rows"])
def test_each_target_or_row_has_a_folder_and_outlives_its_features(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(plots, "save", lambda _, formats: [b""] * len(formats))  # Other tests draw.
    rng = np.random.default_rng(0)
    features = write_bags(tmp_path / "f.parquet", {f"s{n}": rng.normal(size=(2, 4)) + n % 2 for n in range(20)})
    table = [(f"s{n}", f"p{n}", n % 2, 1 - n % 2) for n in range(20)]
    sheet = write_sheet(tmp_path / "l.csv", [("slide_id", "patient_id", "label", "ER/PR"), *table])
    settings = {"mil.classifier": "mean_pooling", "mil.folds": 2}
    options = {"features": features, "labels": sheet, "store": tmp_path / "store", "out": tmp_path / "out"}
    if kind == "targets":
        result = cdnet.evaluate(**options, settings=settings | {"cohort.label_column": ["label", "ER/PR"]})
        folders = {"label": "label", "ER/PR": "ER_PR"}
    else:
        result = cdnet.study(**options, settings=settings, vary={"mil.seed": [0, 1]})
        folders = {name: name for name in ("seed=0", "seed=1")}
    out = Path(result.out)
    assert {row[kind[:-1]] for row in read_csv(out / "metrics.csv")} == folders.keys()
    assert {path.parent.name for path in out.glob(f"{kind}/*/report.html")} == set(folders.values())
    assert len(list(out.glob(f"{kind}/*/model"))) == (2 if kind == "targets" else 1)
    features.unlink()
    done = command("runs", "export", result.json["run"], "--store", tmp_path / "store", "--out", tmp_path / "again")
    assert "the features cannot be read" in done.stderr
    assert contents(tmp_path / "again") == contents(out)


@pytest.fixture(params=["folder", "gcs"])
def folder(request, tmp_path):
    return OutFolder(
        str(tmp_path / "out") if request.param == "folder" else f"{request.getfixturevalue('gcs').bucket()}/o"
    )


def test_only_unchanged_results_are_replaced_or_deleted(folder):
    def put(name, data):
        folder._storage.delete([name])
        folder._storage.create(name, data)

    folder.require_writable()
    folder.write("run", {"a/old": b"1", "a/same": b"2", "b": b"3"})
    put("a/mine", b"mine")
    folder.write("run", {"a/same": b"2", "b": b"4"})
    assert contents(local_path(folder.uri)) == {"a/same": b"2", "a/mine": b"mine", "b": b"4"}
    put("b", b"5")
    for files, cause in (({"b": b"6"}, "b changed"), ({"c": b""}, "b changed"), ({"a/mine": b""}, "no record")):
        with pytest.raises(cdnet.Refusal, match=cause):
            folder.write("run", files)
    assert contents(local_path(folder.uri)) == {"a/same": b"2", "a/mine": b"mine", "b": b"5"}


@pytest.mark.parametrize("renames", range(4))
def test_a_write_that_was_cut_short_is_cleared_by_the_next(tmp_path, monkeypatch, renames):
    folder, allowed, replace = OutFolder(str(tmp_path)), iter(range(renames)), Path.replace
    folder.write("run", {"a": b"1", "b": b"1"})
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Path, "replace", lambda *paths: (next(allowed), replace(*paths)))
        folder.write("run", {"a": b"2", "c": b"2", "d": b"2"})
    folder.write("run", {"a": b"1", "e": b"3"})
    assert contents(tmp_path) == {"a": b"1", "e": b"3"}


def test_file_names_are_distinct_and_stay_in_their_folder():
    names = file_names(["a", "A", "x/y", "x_y", "..", "../z", "é" * 300, "=1+1", "007"])
    assert len({name.casefold() for name in names.values()}) == len(names)
    assert all("/" not in name and name[0] != "." and len(name.encode()) < 200 for name in names.values())
    assert (names["=1+1"], names["007"]) == ("=1+1", "007")


@pytest.mark.charts
def test_a_figure_has_real_text_and_the_same_bytes_at_any_time(monkeypatch):
    drawn = {"f": figures.forest_plot("", {"$a_{$": Estimate(0.7, 0.6, 0.8), "none": Estimate()}, "auc", 0.5)}
    first = figures.as_files(drawn)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    assert figures.as_files(drawn) == first
    assert b">$a_{$</text>" in first["f.svg"]
    assert b"/FontFile2" in first["f.pdf"] and b"/Type3" not in first["f.pdf"]


def test_low_attention_leaves_the_tissue_alone_and_the_scale_bar_is_true():
    tissue = np.random.default_rng(0).integers(100, 200, (200, 600, 3), np.uint8)
    attention = np.array([2.5, 0.4, 0.1])
    scores = PatchScores("", attention, (0, 1), ("", ""), str, {})
    patches = PatchMap(np.array([(0, 0), (2000, 0), (4000, 0)]), 2000, {None: attention}, scores, mpp=0.5)
    drawn = annotated_map(tissue, (0, 0, 6000, 2000), patches, attention, attention_scale(patches), 20)
    np.testing.assert_array_equal(drawn[:200, 200:], tissue[:, 200:])
    assert np.corrcoef(drawn[:200, :200, 0].ravel(), tissue[:, :200, 0].ravel())[0, 1] > 0.99
    assert (drawn[:200, :200, 1] > tissue[:, :200, 1]).all()
    assert (drawn[200:] == 0).all(2).sum(1).max() == 100  # 500 µm, at 5 µm a pixel
