"""Features to and from CLAM, TRIDENT and STAMP."""

import csv
import json
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from cdnet.artifacts.feature_set import open_features
from cdnet.cli.main import app
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin
from cdnet.executors import local
from cdnet.operations.export import slides_of
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.store import tables
from tests.support import rows, write_bags, write_sheet

FORMATS = ("clam", "trident", "stamp")
XY = np.array([[0, 0], [512, 0], [1024, 512]])
FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4)


def write_features(path, slides):
    """Our own table, with the slides' rows mixed up."""
    lines = [
        (n, name, *xy, size, row)
        for name, (f, xys, size) in slides.items()
        for n, (xy, row) in enumerate(zip(xys.tolist(), f.tolist(), strict=True))
    ]
    _, *columns = zip(*sorted(lines), strict=True)
    pq.write_table(pa.table(columns, schema=tables.features(len(columns[-1][0]), "d" * 32)), path)
    return path


def export(features, format_, out, *more):
    arguments = ["export", "--features", features, "--format", format_, "--out", out, "--json", *more]
    return json.loads(CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout)


def imported(folder, mpp=None, **declared):
    source = open_features(str(folder))
    with tempfile.TemporaryDirectory() as scratch:
        slides = slides_of(source, dict.fromkeys(source.bags, mpp), Path(scratch), None, Origin(**declared))
        return {slide.slide_id: slide for slide in slides}


def write_h5(path, root=(), attributes=(), **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(dict(root))
        for name, values in dict(attributes).items():
            file[name].attrs.update(values)


@pytest.fixture
def ours(tmp_path):
    return write_features(tmp_path / "f.parquet", {"a.1": (FEATURES, XY, 1792), "007": (FEATURES[:1], XY[:1], 1792)})


@settings(max_examples=15)
@given(st.permutations(FORMATS), st.floats(0.1, 1.0), st.integers(0, 2**32), st.sampled_from(["007", "a.1", "=é 1"]))
def test_every_layout_gives_back_the_same_features_and_corners(formats, mpp, seed, name):
    random, size = np.random.default_rng(seed), round(448 / mpp)
    slides = {
        slide: (random.normal(0, 1e5, (n, 7)).astype(np.float32), random.integers(0, 500_000, (n, 2)), size)
        for slide, n in ((name, 1), ("other", 50))
    }
    with tempfile.TemporaryDirectory() as folder:
        source, scale = write_features(Path(folder, "f.parquet"), slides), ("--set", f"tiling.mpp={mpp}")
        for format_ in formats:
            source, scale = export(source, format_, Path(folder, format_), *scale)["out"], ()
            found = imported(source)
            assert found.keys() == slides.keys()
            for slide, (features, xy, _) in slides.items():
                assert np.array_equal(found[slide].features, features)
                assert np.array_equal(found[slide].places.xy, xy)
                assert (found[slide].places.size, found[slide].places.mpp, found[slide].origin.maker) == (
                    size,
                    mpp,
                    "d" * 32,
                )


def test_the_files_are_those_that_each_tool_reads(ours, tmp_path):
    sheet = write_sheet(
        tmp_path / "l.csv", [("slide", "patient", "label", "mpp"), ("a.1", "p", "x", 0.25), ("007", "p", "x", 0.25)]
    )
    for format_ in FORMATS:
        export(ours, format_, tmp_path / format_, "--labels", sheet)
    assert np.array_equal(torch.load(tmp_path / "clam/pt_files/a.1.pt", weights_only=True), FEATURES)
    with h5py.File(tmp_path / "clam/patches/a.1.h5") as file:
        assert (file["coords"].attrs["patch_size"], file["coords"].attrs["patch_level"]) == (1792, 0)
    with h5py.File(tmp_path / "trident/20x_896px_640px_overlap/features_features/a.1.h5") as file:
        names = ("patch_size", "level0_magnification", "target_magnification", "patch_size_level0")
        assert [file["coords"].attrs[name] for name in names] == [896, 40, 20, 1792]
    with h5py.File(tmp_path / "stamp/features/a.1.h5") as file:
        assert np.array_equal(file["coords"], XY / 4)
        assert (file.attrs["tile_size_um"], file.attrs["unit"], file.attrs["feat_type"]) == (448, "um", "tile")
        assert not {"encoder", "stamp_version"} & set(file.attrs)
    lines = (tmp_path / "stamp/slide_table.csv").read_text("utf-8-sig").splitlines()
    assert list(csv.reader(lines)) == [["PATIENT", "FILENAME"], ["p", "007.h5"], ["p", "a.1.h5"]]


def test_corners_are_kept_whatever_the_id_column_and_the_file_are_called(ours, tmp_path):
    pq.write_table(pq.read_table(ours).rename_columns({"slide_id": "Bag"}), tmp_path / "features")
    assert np.array_equal(imported(tmp_path / "features")["a.1"].places.xy, XY)


def test_a_sheet_without_labels_is_pointed_out(ours, tmp_path):
    sheet = write_sheet(tmp_path / "l.csv", [("slide", "diagnosis"), ("a.1", "x"), ("007", "y")])
    arguments = ["export", "--features", ours, "--format", "clam", "--out", tmp_path / "out", "--labels", sheet]
    assert "No label table is written" in CliRunner().invoke(app, list(map(str, arguments))).stderr


def test_the_tools_own_files_are_read(tmp_path):
    write_h5(tmp_path / "clam/h5_files/s.h5", features=FEATURES, coords=XY.astype(np.int32))
    level = {"patch_size": 256, "patch_level": 1, "downsample": (2.0001, 2.0)}
    write_h5(tmp_path / "clam/patches/s.h5", attributes={"coords": level}, coords=XY)
    job = {"coords": {"patch_size": 256, "level0_magnification": 40, "target_magnification": 20}}
    write_h5(tmp_path / "trident/20x/patches/s_patches.h5", attributes=job, coords=XY)
    write_h5(tmp_path / "trident/20x/features_uni/s.h5", attributes=job, features=FEATURES.astype("f2"), coords=XY)
    write_h5(tmp_path / "trident/20x/features_uni/glass.h5", attributes=job, features=np.empty(0), coords=XY[:0])
    write_h5(tmp_path / "new/uni-12ab/sub/s.h5", {"tile_size_um": 256.0}, feats=FEATURES.astype("f2"), coords=XY / 2)
    write_h5(tmp_path / "older/s.h5", {"tile_size": 256.0, "unit": "um"}, feats=FEATURES, coords=XY / 2)
    write_h5(tmp_path / "oldest/s.h5", feats=FEATURES, coords=XY / 512 * 224)
    for folder in ("clam", "clam/h5_files", "trident", "new", "older", "oldest"):
        (slide,) = imported(tmp_path / folder, 0.5, patch_um=256 if folder == "oldest" else None).values()
        assert (slide.slide_id, slide.places.size) == ("s", 512), folder
        assert np.array_equal(slide.features, FEATURES)
        assert np.array_equal(slide.places.xy, XY)
    assert open_features(str(tmp_path / "trident")).empty == ["glass"]
    with pytest.raises(Refusal, match=r"µm per pixel.*tiling\.mpp"):
        export(tmp_path / "new", "clam", tmp_path / "out")


@pytest.mark.parametrize("datasets", [{"feats": FEATURES}, {"features": FEATURES}], ids=["oldest STAMP", "bare CLAM"])
def test_a_patch_size_that_no_file_states_is_asked_for(tmp_path, datasets):
    write_h5(tmp_path / "in/s.h5", coords=XY // 512 * 224, **datasets)
    given = (tmp_path / "in", "trident", tmp_path / "out", "--set", "tiling.mpp=0.5")
    with pytest.raises(Refusal, match=r"do not state their patch size.*--patch-um"):
        export(*given)
    export(*given, "--patch-um", 112, "--features-encoder", "uni")
    slide = imported(tmp_path / "out")["s"]
    assert (slide.places.size, slide.encoder) == (224, "uni")
    assert np.array_equal(slide.places.xy, XY // 512 * 224)


def test_the_mpp_setting_serves_only_files_that_state_no_scale(tmp_path):
    job = {"coords": {"patch_size": 256, "level0_magnification": 40, "target_magnification": 20}}
    write_h5(tmp_path / "in/s.h5", attributes=job, features=FEATURES, coords=XY)
    sheet = write_sheet(tmp_path / "l.csv", [("slide", "mpp"), ("s", 0.26)])
    export(tmp_path / "in", "stamp", tmp_path / "nominal", "--set", "tiling.mpp=0.5")
    export(tmp_path / "in", "stamp", tmp_path / "true", "--set", "tiling.mpp=0.5", "--labels", sheet)
    export(tmp_path / "true", "clam", tmp_path / "again", "--set", "tiling.mpp=0.5")
    scales = [imported(tmp_path / folder)["s"].places.mpp for folder in ("nominal", "true", "again")]
    assert scales == [0.25, 0.26, 0.26]


def test_a_tools_folder_evaluates_as_the_same_features_in_parquet_do(tmp_path):
    bags = {f"s{n}": np.random.default_rng(n).normal(n % 2, 1, (1 + n % 3, 4)).astype("f4") for n in range(16)}
    sheet = write_sheet(tmp_path / "l.csv", [("slide", "label"), *((s, n % 2) for n, s in enumerate(bags))])
    export(write_bags(tmp_path / "f.parquet", bags), "clam", tmp_path / "clam")
    (tmp_path / "clam/h5_files/s3.h5").unlink()
    results = []
    for features in ("f.parquet", "clam", "clam/pt_files"):
        inputs = {"features": str(tmp_path / features), "labels": str(sheet)}
        quick = load_settings("tiny", pairs=["mil.epochs=2"])
        run = prepare(Request("evaluate", str(tmp_path / "store"), quick, **inputs), lambda _: None)
        local.execute(run)
        results.append(run.result())
    assert len(rows(results[0]["predictions"])) == 16
    assert {result["predictions"] for result in results} == {results[0]["predictions"]}


def test_nothing_is_replaced_unless_that_is_asked_for(ours, tmp_path):
    out, scale = tmp_path / "out", ("--set", "tiling.mpp=0.25")

    def files():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    assert export(ours, "clam", out, *scale)["work"]["export"] == {"computed": 6, "cached": 0}
    assert export(ours, "clam", out, *scale)["work"]["export"] == {"computed": 0, "cached": 6}
    before = files()
    other = write_features(tmp_path / "g.parquet", {"0": (FEATURES, XY, 1792), "a.1": (FEATURES + 1, XY, 1792)})
    with pytest.raises(Refusal, match=r"replace 2 files.*a\.1\.h5.*--overwrite"):
        export(other, "clam", out, *scale)
    assert files() == before
    export(other, "clam", out, *scale, "--overwrite")
    assert np.array_equal(imported(out)["a.1"].features, FEATURES + 1)


@pytest.mark.parametrize("name", ["../up", "..", "a/b", "a\\b", ".hidden", "", "x" * 300])
def test_a_slide_id_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(Refusal, match="cannot be a file's name"):
        export(write_bags(tmp_path / "f.parquet", {name: FEATURES}), "clam", tmp_path / "out/in")
    assert [path.name for path in tmp_path.iterdir()] == ["f.parquet"]


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_unsound_files_are_refused_by_name(tmp_path):
    def named(name):
        return {"features": {"encoder": name}}

    write_h5(tmp_path / "two/features_a/s.h5", attributes=named("a"), features=FEATURES)
    write_h5(tmp_path / "two/features_b/t.h5", attributes=named("b"), features=FEATURES)
    write_h5(tmp_path / "cube/s.h5", features=np.stack([FEATURES, FEATURES]))
    write_h5(tmp_path / "short/s.h5", features=FEATURES, coords=XY[:2])
    write_h5(tmp_path / "nan/s.h5", features=FEATURES * np.nan)
    write_h5(tmp_path / "later/s.h5", {"cdnet_version": 99}, features=FEATURES)
    (tmp_path / "cut.h5").write_bytes((tmp_path / "nan/s.h5").read_bytes()[:900])
    (tmp_path / "empty.pt").touch()
    torch.save(_Touch(tmp_path / "ran"), tmp_path / "object.pt")
    messages = {
        "two": "different encoders",
        "cube": "not a table of numbers",
        "short": "3 rows of features and 2 of coordinates",
        "nan": "missing or infinite",
        "later": "Upgrade cdnet",
        "cut.h5": "Cannot read features from .*cut.h5",
        "empty.pt": "damaged",
        "object.pt": "pickled Python objects",
    }
    for name, message in messages.items():
        with pytest.raises(Refusal, match=message):
            imported(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_tools_folder_and_a_sheet_are_read_from_a_bucket(ours, gcs, tmp_path):
    export(ours, "trident", tmp_path / "in", "--set", "tiling.mpp=0.25")
    write_sheet(tmp_path / "in/l.csv", [("slide", "label"), ("a.1", "x"), ("007", "y")])
    write_sheet(tmp_path / "in/bad.csv", [("name",), ("a.1",)])
    gcs.upload(tmp_path / "in", bucket := gcs.bucket())
    export(bucket, "clam", tmp_path / "out", "--labels", f"{bucket}/l.csv")
    assert np.array_equal(imported(tmp_path / "out")["a.1"].places.xy, XY)
    assert "a.1" in (tmp_path / "out/dataset.csv").read_text()
    with pytest.raises(Refusal, match=f"The sheet {bucket}/bad.csv has no"):
        export(bucket, "clam", tmp_path / "out", "--labels", f"{bucket}/bad.csv")
