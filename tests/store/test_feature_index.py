"""The store remembers what a folder of imported features holds."""

import os

import h5py
import numpy as np
import pytest

from cdnet.artifacts.feature_set import open_features
from cdnet.exchange import layouts
from cdnet.store import fingerprints
from cdnet.store.outputs import open_storage


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Returns a function that gives each slide's file, rows and digest, and how many files it read for that."""
    monkeypatch.setattr(fingerprints, "_WORTH_REMEMBERING_BYTES", 0)
    monkeypatch.setattr(fingerprints, "_CLOCK_TICK_NS", -1)
    (tmp_path / "features").mkdir()
    for number in range(3):
        np.save(tmp_path / f"features/s{number}.npy", np.full((2 * number, 4), number, np.float32))
    read = []
    monkeypatch.setattr(layouts, "pieces", lambda path, pieces=layouts.pieces: read.append(path) or pieces(path))

    def found(remember=True):
        read.clear()
        features = open_features(str(tmp_path / "features"), open_storage(str(tmp_path / "store")), remember)
        assert features.empty == ["s0"]
        return {name: bag[:3] for name, bag in features.bags.items()}, len(read)

    return found


def test_unchanged_files_are_read_once_and_a_dry_run_stores_nothing(index, tmp_path):
    bags, _ = index(remember=False)
    assert not list(tmp_path.glob("store/fingerprints/*"))
    assert index() == (bags, 3)
    assert index() == (bags, 0)


def test_a_rewrite_that_keeps_the_size_and_the_time_is_noticed(index, tmp_path):
    before, _ = index()
    file = tmp_path / "features/s1.npy"
    times = file.stat()
    while file.stat().st_ctime_ns == times.st_ctime_ns:
        np.save(file, np.full((2, 4), 7, np.float32))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    after, _ = index()
    assert after["s1"] != before["s1"] and after["s2"] == before["s2"]


def test_a_renamed_file_and_a_damaged_index_are_read_again(index, tmp_path):
    index()
    (tmp_path / "features/s1.npy").rename(tmp_path / "features/s3.npy")
    bags, _ = index()
    assert list(bags) == ["s2", "s3"]
    for record in tmp_path.glob("store/fingerprints/*"):
        record.write_bytes(record.read_bytes().replace(b"s3", b"s4"))
    assert index() == (bags, 3)
    assert index() == (bags, 0)


def test_files_that_have_only_just_changed_are_not_remembered(index, monkeypatch):
    monkeypatch.setattr(fingerprints, "_CLOCK_TICK_NS", 10**12)
    assert index() == index()


@pytest.mark.parametrize("kind", ["own", "link", "virtual"])
def test_an_hdf5_file_whose_features_lie_elsewhere_is_read_every_time(kind, index, tmp_path):
    source = tmp_path / "source.h5"
    with h5py.File(source, "w") as file:
        file["features"] = np.ones((2, 4), np.float32)
    for name, rows in (("s0", 0), ("s1", 2)):
        with h5py.File(tmp_path / f"features/{name}.h5", "w") as file:
            if not rows or kind == "own":
                file["features"] = np.ones((rows, 4), np.float32)
            elif kind == "link":
                file["features"] = h5py.ExternalLink(source, "features")
            else:
                layout = h5py.VirtualLayout((2, 4), np.float32)
                layout[:] = h5py.VirtualSource(str(source), "features", (2, 4))
                file.create_virtual_dataset("features", layout)
    bags, _ = index()
    assert index() == (bags, 0 if kind == "own" else 2)
