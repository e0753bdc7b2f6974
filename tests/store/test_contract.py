"""What every back end of `Storage` must do. test_store.py runs the store's own rules on each of them too."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cdnet.errors import Refusal
from cdnet.parallel import map_concurrently
from cdnet.store import copies, uris
from cdnet.store.backends import remote, storage_at
from cdnet.store.keys import file_crc32c
from cdnet.store.outputs import Store
from tests.fault_proxy import FAULTS

DATA = random.Random(0).randbytes(300_000)


# Folders and buckets


@pytest.mark.parametrize("data", [b"", b"first"])
def test_a_write_never_replaces_an_object(store, data):
    assert store.storage.read("a/b") is None
    assert store.storage.create("a/b", data)
    assert not store.storage.create("a/b", data)
    assert not store.storage.create("a/b", b"second")
    assert store.storage.read("a/b") == data


def test_of_simultaneous_writers_exactly_one_creates_the_object(store):
    """Three objects are raced for at once, since a server may keep each object's losers waiting for seconds."""
    together = threading.Barrier(24)

    def write(name, writer):
        together.wait(60)
        return store.storage.create(name, bytes([writer]) * 10_000)

    with ThreadPoolExecutor(24) as pool:
        races = {name: pool.map(write, [name] * 8, range(8)) for name in "abc"}
    for name, outcomes in races.items():
        created = list(outcomes)
        assert sum(created) == 1
        assert store.storage.read(name) == bytes([created.index(True)]) * 10_000


def test_a_listing_holds_what_is_named_and_not_its_neighbours(store):
    for name in ("a/b", "a/bc/d", "a/bd/e/f", "a/.hidden", "ab"):
        store.storage.create(name, name.encode() * 1000)
    assert sorted(store.storage.listing("a/b", "a/bd", "absent")) == ["a/b", "a/bd/e/f"]
    assert len(store.storage.listing("")) == 5
    assert store.storage.children("a") == ["b", "bc", "bd"]
    assert store.storage.children("absent") == store.storage.children("ab") == []
    assert store.storage.read_under("a") == {name: name.encode() * 1000 for name in ("a/b", "a/bc/d", "a/bd/e/f")}
    store.storage.delete(["a/bd/e/f", "absent"])
    assert sorted(store.storage.listing("a")) == ["a/.hidden", "a/b", "a/bc/d"]
    if not store.storage.uri().startswith("s3://"):  # SeaweedFS shows an emptied folder for some minutes more.
        assert store.storage.children("a") == ["b", "bc"]


def test_every_back_end_describes_reads_and_identifies_an_object_alike(store):
    storage = store.storage
    storage.create("a/b", b"123456789")
    info = storage.stat("a/b")
    assert (info.uri, info.size, info.stamp[0]) == (storage.uri("a/b"), 9, 9)
    assert storage.listing("a")["a/b"].stamp == storage_at(info.uri).stat().stamp == info.stamp
    assert storage.read_range(info, 2, 5) == b"345"
    assert storage.checksum(info) == 0xE3069283
    assert [storage.stat(name) for name in ("a", "absent", "a/b/c")] == [None] * 3
    storage.delete(["a/b"])
    storage.create("a/b", b"other")
    assert storage.stat("a/b").stamp != info.stamp


# Buckets


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_listing_of_many_pages_is_whole(cloud, page_size):
    """A dash and a dot sort before a slash, so a server that keeps real folders may order these names otherwise."""
    storage = storage_at(cloud.bucket())
    names = [f"top/{name}" for name in ("a-b", "a.c", "a/b/c", "a/b/d", "a/e", "a0", "ab/c", "ab/d/e", "b", "c/d")]
    map_concurrently(lambda name: cloud.put(storage.uri(name), b"1"), [*names, "top2/a"])
    cloud.page_size = page_size
    assert sorted(info.uri for info in storage.scan("top/")) == [storage.uri(name) for name in names]
    assert len(cloud.requests) >= len(names) / page_size
    assert sorted(storage.listing("top/a", "top/ab")) == [*names[2:5], *names[6:8]]
    assert storage.children("top") == ["a", "a-b", "a.c", "a0", "ab", "b", "c"]


def test_outputs_are_found_wherever_a_page_ends(cloud):
    store, keys = Store(f"{cloud.bucket()}/store"), ["a0", "a1", "aa", "ab", "b0"]
    for key in keys:
        store.ensure("stage", key, lambda folder: (folder / "file").touch())
    for cloud.page_size in (1, 2, 3):
        assert all(store.find_all("stage", keys))
        assert len(store.storage.listing("stage")) == len(store.storage.listing("")) == 2 * len(keys)


def test_a_writer_whose_answer_was_lost_knows_its_own_object_from_anothers(cloud):
    storage = storage_at(cloud.bucket())
    storage.create("theirs", b"same")
    for name, is_created in {"ours": True, "theirs": False}.items():
        cloud.faults("lost", only="upload", most=1)
        assert storage.create(name, b"same") == is_created
    assert cloud.injected["lost"] == 2


def test_a_file_or_a_folder_is_fetched_once_and_again_when_it_changes(cloud):
    root, cloud.lists_checksums = cloud.bucket(), False
    for name, data in {"f/a b#?%é.txt": b"1", "f/deep/b": b"2", "f/": b"", "f2/c": b"3", "f/none": b""}.items():
        cloud.put(f"{root}/{name}", data)
    assert uris.local_path(f"{root}/f/deep/b").read_bytes() == b"2"
    assert [request.uri for request in cloud.requests if request.kind == "download"] == [f"{root}/f/deep/b"]
    folder = uris.local_path(f"{root}/f/")
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert found == {"a b#?%é.txt": b"1", "deep/b": b"2", "none": b""}
    assert cloud.downloaded() == 2
    cloud.put(f"{root}/f/deep/b", b"new")
    assert (uris.local_path(f"{root}/f") / "deep/b").read_bytes() == b"new"
    assert not (absent := uris.local_path(f"{root}/absent")).exists()
    assert copies.with_uris(f"{absent} and {folder}/none") == f"{root}/absent and {root}/f/none"
    assert [uris.is_file(f"{root}/{name}") for name in ("f2/c", "f2", "f2/c/x", "")] == [True, False, False, False]
    assert [uris.is_folder(f"{root}/{name}") for name in ("f2/c", "f2", "absent", "")] == [False, True, False, True]


@pytest.mark.parametrize("fault", FAULTS)
def test_every_kind_of_request_outlasts_a_fault(cloud, fault, tmp_path, monkeypatch):
    storage = storage_at(cloud.bucket())
    large = tmp_path / "large"
    large.write_bytes(DATA * 30)  # Above 8 MiB, an upload is resumable.

    def with_faults(function, *arguments, most=2):
        cloud.faults(fault, most=most)
        return function(*arguments)

    assert with_faults(storage.create, "small", DATA)
    assert not with_faults(storage.create, "small", DATA)
    assert with_faults(storage.create, "large", large)
    assert with_faults(storage.read, "small") == DATA
    assert with_faults(storage.read, "absent") is with_faults(storage.stat, "absent") is None
    info = with_faults(storage.stat, "small")
    assert with_faults(storage.read_range, info, 10, 1000) == DATA[10:1000]
    with_faults(storage.download, info, tmp_path / "whole")
    monkeypatch.setattr(remote, "_SLICE_BYTES", 70_000)
    with_faults(storage.download, info, tmp_path / "sliced", most=4)
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "sliced").read_bytes() == DATA
    cloud.page_size = 1
    assert list(map(storage.checksum, with_faults(storage.files))) == [file_crc32c(large), info.crc32c]
    with_faults(storage.delete, ["small"])
    assert with_faults(storage.children) == ["large"]
    assert cloud.injected[fault] >= 10


def test_a_download_that_is_cut_and_then_corrupted_is_still_checked(cloud):
    uri = cloud.put(f"{cloud.bucket()}/file", DATA)
    for seed in range(8):
        cloud.faults("cut", "corrupt", most=3, seed=seed)
        assert storage_at(uri).read("") == DATA


@pytest.mark.filterwarnings("ignore:Requests to")
def test_lasting_faults_are_refused_by_cause_and_leave_no_file(cloud, tmp_path):
    storage = storage_at(cloud.put(f"{cloud.bucket()}/file", DATA))
    info = storage.stat()
    causes = {"corrupt": "checksum", "cut": "12 tries", "503": "12 tries", "400": "400"}
    causes |= {"403": "objectViewer|s3:GetObject", "401": "gcloud auth|AWS_ACCESS_KEY_ID"}
    for fault, cause in causes.items():
        cloud.faults(fault)
        with pytest.raises(Refusal, match=cause):
            storage.download(info, tmp_path / "file")
    cloud.faults("corrupt")
    with pytest.raises(Refusal, match="differ"):
        storage.read_range(info, 0, len(DATA))
    cloud.faults()
    cloud.put(info.uri, DATA[::-1])
    with pytest.raises(Refusal, match="replaced"):
        storage.download(info, tmp_path / "file")
    assert not list(tmp_path.iterdir())
    with pytest.raises(Refusal, match="no bucket named absent"):
        Store(f"{info.uri.partition(':')[0]}://absent/store").find("tile", "key")


def test_a_synced_folder_outlives_its_machine(cloud):
    storage = Store(cloud.bucket()).storage
    with storage.synced("checkpoints/key") as folder:
        (folder / "1").write_bytes(b"one")
        (folder / "2.partial").write_bytes(b"tw")
        while not storage.children("checkpoints/key"):
            time.sleep(0.05)
        assert storage.children("checkpoints/key") == ["1"]
    with pytest.raises(SystemExit), storage.synced("checkpoints/key") as folder:
        assert (folder / "1").read_bytes() == b"one"
        (folder / "2").write_bytes(b"two")
        (folder / "1").unlink()
        raise SystemExit(143)
    assert [request.kind for request in cloud.requests[-2:]] == ["upload", "delete"]
    assert storage.read_under("checkpoints") == {"checkpoints/key/2": b"two"}
