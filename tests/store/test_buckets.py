import gzip
import os
import random
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.errors import Refusal
from cdnet.parallel import map_concurrently
from cdnet.store import scratch, uris
from cdnet.store.backends import remote
from cdnet.store.backends.gcs import default_client
from cdnet.store.outputs import Store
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
    "uri", ["az://bucket/x", "s3:/bucket/x", "https://example.org/x", "gs:/bucket/x", "GS://b/x", "gs://", "gs://B"]
)
def test_what_is_neither_a_path_nor_a_bucket_is_not_taken_for_a_folder(uri):
    with pytest.raises(Refusal, match="gs://BUCKET/PATH"):
        Store(uri)


def test_an_object_cannot_be_copied_out_of_its_folder():
    with pytest.raises(Refusal, match=r"\.\. in its name"):
        remote.place_under(Path("/copy"), "gs://bucket/f", "gs://bucket/f/../../a")


def test_a_sheet_that_was_uploaded_with_gzip_encoding_reads_as_itself(gcs):
    root = gcs.bucket()
    blob = default_client().bucket(root.removeprefix("gs://")).blob("labels.csv")
    blob.content_encoding = "gzip"
    blob.upload_from_string(gzip.compress(b"slide_id,label\n"))
    assert uris.local_path(f"{root}/labels.csv").read_bytes() == b"slide_id,label\n"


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
