import json
import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cdnet.errors import Refusal
from cdnet.store import fingerprints, tables
from cdnet.store.keys import digest
from cdnet.store.outputs import Manifest, Store
from cdnet.store.project import Journal


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    root = tmp_path if request.param == "folder" else request.getfixturevalue("gcs").bucket()
    return Store(f"{root}/store")


def replace(store, name, data):
    store.objects.delete([name])
    if data is not None:
        store.objects.create(name, data)


def put(store, text):
    with store.attempt("stage", "key") as attempt:
        (attempt.folder / "file").write_text(text)
        return attempt.commit(text=text)


def test_racing_attempts_all_adopt_one_winner(store):
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda n: put(store, str(n)), range(16)))
    assert len({output.uri() for output in outputs}) == 1
    assert outputs[0].path("file").read_text() == outputs[0].facts["text"]
    assert len(store.objects.children("stage/key")) == 2  # the winner and its manifest


def test_neither_a_failure_nor_a_killed_attempt_is_cached(store):
    with pytest.raises(ZeroDivisionError):
        store.ensure("stage", "key", lambda folder: (folder / "file").write_text("half") / 0)
    (store.attempt("stage", "key").folder / "file").write_text("half")
    assert store.find("stage", "key") is None
    assert put(store, "whole").path("file").read_text() == "whole"


@pytest.mark.parametrize("left", [None, b""])
def test_a_deleted_or_truncated_output_is_made_again(store, left):
    replace(store, f"stage/key/{put(store, 'first').manifest.attempt}/file", left)
    assert store.find("stage", "key") is None
    put(store, "second")
    assert store.find("stage", "key").path("file").read_text() == "second"


def test_formats_of_a_later_release_are_refused(store, tmp_path):
    manifest = json.loads(put(store, "x").manifest.dump())
    replace(store, "stage/key/manifest-0.json", json.dumps(manifest | {"version": 2}).encode())
    with pytest.raises(Refusal, match="version 2"):
        store.find("stage", "key")
    later = tables.TILES.with_metadata({"cdnet.table": "tiles", "cdnet.version": "9"})
    pq.write_table(pa.Table.from_pylist([], later), tmp_path / "t.parquet")
    with pytest.raises(Refusal, match="version 9"):
        tables.read_table(tmp_path / "t.parquet")


def test_a_fingerprint_is_crc32c_and_sees_a_rewrite_that_keeps_size_and_time(store, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_CLOCK_TICK_NS", -1)
    monkeypatch.setattr(fingerprints, "_WORTH_REMEMBERING_BYTES", 0)
    file = tmp_path / "slide"
    file.write_bytes(b"123456789")
    assert fingerprints.Fingerprints(store.objects, [file]).of(file) == (9, 0xE3069283)  # the standard's check value
    with monkeypatch.context() as patch:
        patch.delattr(fingerprints, "file_crc32c")
        assert fingerprints.Fingerprints(store.objects, [file]).of(file) == (9, 0xE3069283)
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(b"987654321")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprints.Fingerprints(store.objects, [file]).of(file)[1] != 0xE3069283


def test_a_journal_loses_no_append(store):
    one, other = (Journal(store.objects, "p", "log") for _ in range(2))
    record = Manifest(attempt="a", sizes={}, digests={}, facts={})
    assert one.append(record)
    assert not other.append(record)
    assert len(list(other.unread())) == 1
    assert other.append(record)


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".."])
def test_a_project_name_stays_inside_the_store(store, name):
    with pytest.raises(Refusal, match="project's name"):
        Journal(store.objects, name, "split")


def test_a_listing_holds_what_is_named_and_not_its_neighbours(store):
    for name in ("a/b", "a/bc/d", "a/bd/e/f", "a/.hidden", "ab"):
        store.objects.create(name, name.encode() * 1000)
    assert sorted(store.objects.listing("a/b", "a/bd", "absent")) == ["a/b", "a/bd/e/f"]
    assert len(store.objects.listing("")) == 5
    assert store.objects.children("a") == ["b", "bc", "bd"]
    assert store.objects.children("absent") == store.objects.children("ab") == []
    assert store.objects.read_under("a") == {name: name.encode() * 1000 for name in ("a/b", "a/bc/d", "a/bd/e/f")}
    store.objects.delete(["a/bd/e/f", "absent"])
    assert store.objects.children("a") == ["b", "bc"]


def test_digests_ignore_key_order_only():
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1}) != digest({"a": 2, "b": 1})
    assert digest("ab", "c") != digest("a", "bc")
