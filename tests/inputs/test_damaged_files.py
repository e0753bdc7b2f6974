"""Any damage to a file that users bring gives a refusal, or a result: no other error, hang or huge allocation."""

import json
import os
import random

import h5py
import numpy as np
import openpyxl
import pytest
import torch

from cdnet.cohort.gdc import read_manifest
from cdnet.cohort.sheet import read_sheet
from cdnet.config.cohort import CohortSettings
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.slides.regions import region_mask
from tests.cohort.test_exchange import FEATURES, XY, imported, write_h5
from tests.slides.test_annotations import annotation, asap

TABLE = [("slide_id", "patient", "label", "mpp", "set"), ("a", "p", "x", 0.25, "train"), ("b", "q", "y", 0.5, "test")]
SQUARE = [[0, 0], [500, 0], [500, 500], [0, 500], [0, 0]]
PIECES = [b"", b"\0", b"\xff", b'"', b"\n", b",", b"[", b"{", b"-", b"9" * 400, b"1e999", b"NaN", b"null", b": ", b"*a"]


def regions(ring=SQUARE):
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {}}
    return json.dumps({"type": "FeatureCollection", "features": [feature]})


def workbook(path):
    book = openpyxl.Workbook()
    for row in TABLE:
        book.active.append(row)
    book.save(path)


def text(content):
    return lambda path: path.write_text(content)


FILES = {
    "s.csv": (text("\n".join(",".join(map(str, r)) for r in TABLE)), lambda path: read_sheet(path, CohortSettings())),
    "s.xlsx": (workbook, lambda path: read_sheet(path, CohortSettings())),
    "m.txt": (text("id\tfilename\tmd5\tsize\n1\ta.svs\tff\t10\n2\tb.svs\tee\t20\n"), read_manifest),
    "c.yaml": (text("mil: &a\n  epochs: 3\n  lr: 0.1\nsplit: {by: site}\n"), lambda path: load_settings(config=path)),
    "r.json": (text(regions()), lambda path: region_mask(str(path), 100, 10, 10)),
    "r.xml": (text(asap(annotation(SQUARE))), lambda path: region_mask(str(path), 100, 10, 10)),
    "a.pt": (lambda path: torch.save(torch.from_numpy(FEATURES), path), imported),
    "a.h5": (
        lambda path: write_h5(path, {"tile_size_um": 256.0, "cdnet_mpp": 0.5}, feats=FEATURES, coords=XY),
        imported,
    ),
}


def corrupt(data, seed, is_text):
    choose = random.Random(seed)
    used = [at for at, byte in enumerate(data) if byte]
    for _ in range(choose.randint(1, 3)):
        at = choose.choice(used)
        piece = choose.choice(PIECES) if is_text else bytes([choose.choice([0, 255, choose.randrange(256)])])
        data = data[:at] + piece + data[at + (choose.randrange(4) if is_text else 1) :]
    return data[: choose.randrange(len(data))] if seed % 10 == 0 else data


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FILES)
def test_damage_is_refused_with_the_files_name(tmp_path, name, seeds):
    write, read = FILES[name]
    path = tmp_path / name
    write(path)
    read(path)
    intact = path.read_bytes()
    messages = []
    for seed in seeds:
        path.write_bytes(corrupt(intact, seed, is_text=b"\0" not in intact))
        try:
            read(path)
        except Refusal as refusal:
            messages.append(str(refusal))
    assert messages
    assert [
        text for text in messages if name not in text and "setting" not in text and "features of a " not in text
    ] == []


@pytest.mark.parametrize("number", [float("inf"), float("nan"), 1e300])
def test_a_region_with_an_impossible_corner_is_refused(tmp_path, number):
    (tmp_path / "r.json").write_text(regions([*SQUARE[:2], [number, 500], *SQUARE[3:]]))
    with pytest.raises(Refusal, match=r"r\.json.*not a number of pixels"):
        region_mask(str(tmp_path / "r.json"), 100, 10, 10)


@pytest.mark.parametrize(
    ("shape", "chunks", "written"), [((3, 4), None, 0), ((3, 4), (1, 4), 2), ((16_000_000, 65_536), (1, 4), 0)]
)
def test_rows_that_a_killed_writer_left_out_are_not_read_as_zeros(tmp_path, shape, chunks, written):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        features = file.create_dataset("features", shape, "f4", chunks=chunks)
        for row in range(written):
            features[row] = 1
    with pytest.raises(Refusal, match=r"a\.h5: its features were not written to their end"):
        imported(tmp_path)


def test_a_file_whose_name_is_not_utf8_is_refused(tmp_path):
    write_h5(tmp_path / os.fsdecode("é.h5".encode("latin-1")), features=FEATURES)
    with pytest.raises(Refusal, match=r"\\xe9\.h5 is not UTF-8"):
        imported(tmp_path)


def test_compressed_and_growing_datasets_are_whole(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", data=FEATURES * 0, chunks=(2, 3), maxshape=(None, 4), compression="gzip")
    assert not imported(tmp_path)["a"].features.any()


@pytest.mark.parametrize("coords", [XY * np.nan, XY * 2**40, XY[:, 0], np.array([[b"1", b"2"]] * 3)])
def test_corners_that_are_not_pixels_are_refused(tmp_path, coords):
    write_h5(tmp_path / "a.h5", features=FEATURES, coords=coords)
    with pytest.raises(Refusal, match=r"a\.h5.*(corners|coords)"):
        imported(tmp_path)


@pytest.mark.parametrize("size", ["1234567", "1234567.0", '"1,234,567"', "1.234.567", "1\xa0234\xa0567", "1.23E+06"])
def test_a_manifests_size_is_read_as_spreadsheets_save_it_unless_digits_are_lost(tmp_path, size):
    (tmp_path / "m.csv").write_text(f"id,filename,md5,size\n1,a.svs,ff,{size}\n", "utf-8")
    if "E" in size:
        with pytest.raises(Refusal, match=r"Line 2.*'1\.23E\+06'"):
            read_manifest(tmp_path / "m.csv")
    else:
        assert read_manifest(tmp_path / "m.csv")[0].size == 1234567
