import gzip
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.errors import Refusal
from cdnet.parallel import map_concurrently
from cdnet.store import copies, scratch, uris
from cdnet.store.backends import remote, storage_at
from cdnet.store.backends.gcs import default_client
from cdnet.store.keys import file_crc32c
from cdnet.store.outputs import Store
from tests.buckets import FAULTS
from tests.servers import wait_for

DATA = random.Random(0).randbytes(300_000)
NAMES = st.lists(st.sampled_from(["a", "b c", "..", ".", "é#?", "x/y", "z/"]), max_size=5)


@given(NAMES, NAMES)
def test_a_bucket_uri_is_joined_as_a_path_is(one, other):
    assert uris.join("gs://bucket/", *one) == f"gs://bucket{uris.join('/', *one)}".rstrip("/")
    for root in ("gs://bucket", "/"):
        uri, start = uris.join(root, *one), uris.join(root, *other)
        assert uris.join(start, uris.relative(uri, start)) == uri
        assert uris.is_under(uri, start) == (not uris.relative(uri, start).startswith(".."))
    assert uris.join("/store", uris.relative("gs://bucket/x", "/store")) == "gs://bucket/x"


@pytest.mark.parametrize(
    "uri", ["s3://bucket/x", "https://example.org/x", "gs:/bucket/x", "GS://b/x", "gs://", "gs://B"]
)
def test_what_is_neither_a_path_nor_a_bucket_is_not_taken_for_a_folder(uri):
    with pytest.raises(Refusal, match="gs://BUCKET/PATH"):
        Store(uri)


def test_a_file_or_a_folder_is_fetched_once_and_again_when_it_changes(gcs):
    root, gcs.lists_checksums = gcs.bucket(), False
    for name, data in {"f/a b#?%é.txt": b"1", "f/deep/b": b"2", "f/": b"", "f2/c": b"3", "f/none": b""}.items():
        gcs.put(f"{root}/{name}", data)
    assert uris.local_path(f"{root}/f/deep/b").read_bytes() == b"2"
    assert [request.uri for request in gcs.requests if request.kind == "download"] == [f"{root}/f/deep/b"]
    folder = uris.local_path(f"{root}/f/")
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert found == {"a b#?%é.txt": b"1", "deep/b": b"2", "none": b""}
    assert gcs.downloaded() == 2
    gcs.put(f"{root}/f/deep/b", b"new")
    assert (uris.local_path(f"{root}/f") / "deep/b").read_bytes() == b"new"
    assert not (absent := uris.local_path(f"{root}/absent")).exists()
    assert copies.with_uris(f"{absent} and {folder}/none") == f"{root}/absent and {root}/f/none"
    assert [uris.is_file(f"{root}/{name}") for name in ("f2/c", "f2", "f2/c/x", "")] == [True, False, False, False]
    assert [uris.is_folder(f"{root}/{name}") for name in ("f2/c", "f2", "absent", "")] == [False, True, False, True]


def test_an_object_cannot_be_copied_out_of_its_folder():
    with pytest.raises(Refusal, match=r"\.\. in its name"):
        remote.place_under(Path("/copy"), "gs://bucket/f", "gs://bucket/f/../../a")


def test_a_sheet_that_was_uploaded_with_gzip_encoding_reads_as_itself(gcs):
    root = gcs.bucket()
    blob = default_client().bucket(root.removeprefix("gs://")).blob("labels.csv")
    blob.content_encoding = "gzip"
    blob.upload_from_string(gzip.compress(b"slide_id,label\n"))
    assert uris.local_path(f"{root}/labels.csv").read_bytes() == b"slide_id,label\n"


@pytest.mark.parametrize("fault", FAULTS)
def test_every_kind_of_request_outlasts_a_fault(gcs, fault, tmp_path, monkeypatch):
    storage = storage_at(gcs.bucket())
    large = tmp_path / "large"
    large.write_bytes(DATA * 30)  # Above 8 MiB, an upload is resumable.

    def with_faults(function, *arguments, most=2):
        gcs.faults(fault, most=most)
        return function(*arguments)

    assert with_faults(storage.create, "small", DATA)
    assert not with_faults(storage.create, "small", DATA)
    assert with_faults(storage.create, "large", large)
    assert with_faults(storage.read, "small") == DATA
    info = with_faults(storage.stat, "small")
    assert with_faults(storage.read_range, info, 10, 1000) == DATA[10:1000]
    with_faults(storage.download, info, tmp_path / "whole")
    monkeypatch.setattr(remote, "_SLICE_BYTES", 70_000)
    with_faults(storage.download, info, tmp_path / "sliced", most=4)
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "sliced").read_bytes() == DATA
    gcs.page_size = 1
    assert [found.crc32c for found in with_faults(storage.files)] == [file_crc32c(large), info.crc32c]
    with_faults(storage.delete, ["small"])
    assert with_faults(storage.children) == ["large"]
    assert gcs.injected[fault] >= 10


def test_a_download_that_is_cut_and_then_corrupted_is_still_checked(gcs):
    uri = gcs.put(f"{gcs.bucket()}/file", DATA)
    for seed in range(8):
        gcs.faults("cut", "corrupt", most=3, seed=seed)
        assert storage_at(uri).read("") == DATA


@pytest.mark.filterwarnings("ignore:Requests to")
def test_lasting_faults_are_refused_by_cause_and_leave_no_file(gcs, tmp_path):
    storage = storage_at(gcs.put(f"{gcs.bucket()}/file", DATA))
    info = storage.stat()
    causes = {"corrupt": "checksum", "503": "12 tries", "403": "objectViewer", "401": "gcloud auth", "400": "400"}
    for fault, cause in causes.items():
        gcs.faults(fault)
        with pytest.raises(Refusal, match=cause):
            storage.download(info, tmp_path / "file")
    gcs.faults("corrupt")
    with pytest.raises(Refusal, match="differ"):
        storage.read_range(info, 0, len(DATA))
    gcs.faults()
    gcs.put(info.uri, DATA[::-1])
    with pytest.raises(Refusal, match="replaced"):
        storage.download(info, tmp_path / "file")
    assert not list(tmp_path.iterdir())
    with pytest.raises(Refusal, match="no bucket named absent"):
        Store("gs://absent/store").find("tile", "key")


def test_a_copy_that_does_not_fit_is_refused_before_it_starts(gcs, monkeypatch):
    uri = gcs.put(f"{gcs.bucket()}/file", DATA)
    monkeypatch.setattr(scratch.shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(Refusal, match="TMPDIR"):
        uris.local_path(uri)
    assert not gcs.downloaded()


def test_any_number_of_keys_is_found_in_sixteen_requests(gcs):
    store, keys = Store(f"{gcs.bucket()}/store"), [f"{number:02x}" for number in range(0, 256, 4)]
    map_concurrently(lambda key: store.ensure("stage", key, lambda _: {"key": key}), keys[1:])
    gcs.requests.clear()
    assert [output and output.facts["key"] for output in store.find_all("stage", keys)] == [None, *keys[1:]]
    assert len(gcs.requests) == 16


def test_a_synced_folder_outlives_its_machine(gcs):
    storage = Store(gcs.bucket()).storage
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
    assert [request.kind for request in gcs.requests[-2:]] == ["upload", "delete"]
    assert storage.read_under("checkpoints") == {"checkpoints/key/2": b"two"}


def test_a_machine_that_is_lost_while_it_uploads_a_checkpoint_leaves_the_one_before(gcs, tmp_path):
    """Its replacement is too large for one request, and the process is killed between the two."""
    root = gcs.bucket()
    gcs.put(f"{root}/checkpoints/1", b"one")
    program = f"""if True:
        from cdnet.store.outputs import Store
        with Store({root!r}).storage.synced("checkpoints") as folder:
            (folder / "2.partial").write_bytes(bytes(9 << 20))
            (folder / "2.partial").rename(folder / "2")
            (folder / "1").unlink()
    """
    gcs.latency = 0.3
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}) as node:
        wait_for(lambda: any(request.kind == "upload" for request in gcs.requests))
        gcs.faults("503", only="upload")  # so that it cannot finish first
        node.kill()
    gcs.latency = 0
    assert Store(root).storage.read_under("checkpoints") == {"checkpoints/1": b"one"}


def test_what_a_killed_process_left_is_removed_and_a_living_one_keeps_its_own(tmp_path):
    program = "from cdnet.store.scratch import scratch_folder as f; print(f(), flush=True); input()"
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "stdin": -1, "stdout": -1, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **options) as killed:
        folder = Path(killed.stdout.readline().strip())
        with subprocess.Popen([sys.executable, "-c", program], **options) as other:
            other.stdout.readline()
            assert folder.is_dir()
            killed.kill()
            killed.wait()
            other.communicate("\n")
    assert not list(tmp_path.iterdir())


def test_the_stand_in_discards_an_upload_that_is_cut_short(gcs):
    root = gcs.bucket()
    path = f"/upload/storage/v1/b/{root.removeprefix('gs://')}/o?uploadType=resumable"
    with socket.create_connection(("127.0.0.1", urlsplit(gcs.url).port), timeout=10) as client:
        client.sendall(f'POST {path} HTTP/1.1\r\nContent-Length: 999\r\n\r\n{{"name": "a"}}'.encode())
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1) == b""
    assert not gcs.requests
