import errno
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cdnet.errors import Corrupt, Refusal, Unwritable
from cdnet.store import fingerprints, manifests, tables
from cdnet.store.backends import folder as folder_backend
from cdnet.store.backends import storage_at
from cdnet.store.full_disk import naming_full_disk
from cdnet.store.keys import digest
from cdnet.store.outputs import Manifest, Store
from cdnet.store.project import Journal
from cdnet.store.uris import local_path


def replace(store, name, data):
    store.storage.delete([name])
    if data is not None:
        store.storage.create(name, data)


def put(store, text):
    with store.attempt("stage", "key") as attempt:
        (attempt.folder / "file").write_text(text)
        return attempt.commit(text=text)


def test_racing_attempts_all_adopt_one_winner(store):
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda n: put(store, str(n)), range(16)))
    assert len({output.uri() for output in outputs}) == 1
    assert outputs[0].path("file").read_text() == outputs[0].facts["text"]
    assert len(store.storage.listing("stage/key")) == 2  # the winner's file and its manifest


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

    def fingerprint():
        info = storage_at(str(file)).stat()
        return fingerprints.Fingerprints(store.storage, [info]).of(info)

    assert fingerprint() == (9, 0xE3069283)  # the standard's check value
    with monkeypatch.context() as patch:
        patch.delattr(folder_backend, "file_crc32c")
        assert fingerprint() == (9, 0xE3069283)
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(b"987654321")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint()[1] != 0xE3069283


def test_a_journal_loses_no_append(store):
    one, other = (Journal(store.storage, "p", "log") for _ in range(2))
    record = Manifest(attempt="a", sizes={}, digests={}, facts={})
    assert one.append(record)
    assert not other.append(record)
    assert len(list(other.unread())) == 1
    assert other.append(record)


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".."])
def test_a_project_name_stays_inside_the_store(store, name):
    with pytest.raises(Refusal, match="project's name"):
        Journal(store.storage, name, "split")


def test_a_full_disk_is_known_by_its_errno_or_else_by_the_systems_words():
    full = os.strerror(errno.ENOSPC)
    for error in (OSError(errno.ENOSPC, "in other words"), RuntimeError(f"I/O error: {full} (os error 28)")):
        with pytest.raises(Unwritable, match=f"Cannot write to here: {full}"), naming_full_disk("here"):
            raise error
    for error in (OSError(errno.ENOENT, "No such file", full), RuntimeError(f"shared memory: {full}")):
        with pytest.raises(type(error)), naming_full_disk("here"):
            raise error


def test_a_store_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="must be a folder"):
        Store(str(tmp_path / "file"))


def test_digests_ignore_key_order_only():
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1}) != digest({"a": 2, "b": 1})
    assert digest("ab", "c") != digest("a", "bc")


@pytest.fixture
def output(store):
    return store.ensure("stage", "a" * 32, lambda folder: {"n": (folder / "file").write_text("first")})[0]


def test_an_output_with_other_bytes_is_refused_by_any_route_and_counts_again_once_restored(store, output):
    name = f"{output.folder}/file"
    replace(store, name, b"fiRst")
    for read in (lambda: output.path("file"), lambda: local_path(output.uri("file")), lambda: local_path(output.uri())):
        with pytest.raises(Corrupt, match=output.uri("file")):
            read()
    with pytest.warns(UserWarning, match="is damaged"):
        assert store.find("stage", "a" * 32) is None
    replace(store, name, b"first")
    assert store.find("stage", "a" * 32) == output
    assert store.storage.listing(output.folder).keys() == {name}


@pytest.mark.parametrize("store", ["folder"], indirect=True)
def test_a_lookup_hashes_nothing_but_a_copied_file_and_that_once(store, output, monkeypatch):
    hashed = []
    monkeypatch.setattr(manifests, "has_digest", lambda path, _: not hashed.append(path))
    assert store.find("stage", "a" * 32) and not hashed
    os.utime(store.storage.uri(f"{output.prefix}/manifest-0.json"), (0, 0))
    assert store.find("stage", "a" * 32) and store.find("stage", "a" * 32)
    assert hashed == [Path(output.uri("file"))]


def test_no_flipped_bit_gives_another_record():
    record = Manifest(attempt="a1", sizes={"é": 12}, digests={}, facts={"auc": 0.25, "ok": [True, None]})
    for at, bit in itertools.product(range(len(record.dump())), range(8)):
        data = bytearray(record.dump())
        data[at] ^= 1 << bit
        with suppress(Refusal):
            assert Manifest.parse(bytes(data), "file") == record
    assert Manifest.parse(json.dumps(json.loads(record.dump()), indent=2, sort_keys=True).encode(), "file") == record


def test_a_journal_with_a_gap_is_refused(store):
    journal = Journal(store.storage, "p", "log")
    for _ in range(3):
        assert journal.append(Manifest(attempt="a", sizes={}, digests={}, facts={})) and list(journal.unread())
    store.storage.delete([name for name in store.storage.listing("projects") if "000001" in name])
    with pytest.raises(Corrupt, match=r"000001\.json is missing"):
        list(Journal(store.storage, "p", "log").unread())


def test_a_path_that_is_not_utf8_is_refused(tmp_path):
    for use in (Store, local_path):
        with pytest.raises(Refusal, match="not UTF-8"):
            use(str(tmp_path / os.fsdecode(b"caf\xe9")))
