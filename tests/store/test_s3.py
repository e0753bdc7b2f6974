"""What is particular to S3: its checksums, its credentials, and servers that differ. test_contract.py has the rest."""

import base64
import gzip
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import google_crc32c
import pytest

from cdnet.errors import ReadOnly, Refusal
from cdnet.store import uris
from cdnet.store.backends import remote, s3_client, storage_at
from cdnet.store.backends import s3 as s3_backend
from cdnet.store.backends.failures import ObjectGone
from cdnet.store.outputs import Store
from tests.seaweed import PUBLIC_BUCKET, forget_clients
from tests.support import refused

DATA = random.Random(0).randbytes(300_000)
CRC32C = google_crc32c.value(DATA)
NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


@pytest.fixture
def configure(s3, monkeypatch):
    """Sets variables for the next client. None removes one."""

    def configure(**variables):
        for name, value in variables.items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, str(value))
        forget_clients()

    yield configure
    forget_clients()


@pytest.fixture(scope="module")
def public(s3_server):
    return s3_server.put(f"{s3_server.bucket(PUBLIC_BUCKET)}/file", b"content")


def kinds(service):
    return Counter(request.kind for request in service.requests)


# Writing


def test_a_write_that_conflicts_with_another_is_sent_again(s3):
    storage = storage_at(s3.bucket())
    for status in ("409", "412"):  # After this 412 there is no object, as when it has just been deleted.
        s3.faults(status, only="upload .*/file", most=2)
        assert storage.create(f"file{status}", b"content")
        assert (s3.injected[status], storage.read(f"file{status}")) == (2, b"content")


def test_a_server_that_ignores_if_none_match_is_refused_before_anything_is_replaced(s3):
    root = s3.bucket(probed=False)
    s3.put(f"{root}/file", b"first")
    s3.overwrites = 99
    for _ in range(2):
        with pytest.raises(Refusal, match="does not honour If-None-Match"):
            storage_at(root).create("file", b"second")
    assert storage_at(root).contents(storage_at(root).listing("")) == {"file": b"first"}


def test_a_server_that_rejects_if_none_match_is_refused(s3):
    s3.faults("501", only="upload")
    with pytest.raises(Refusal, match="does not honour If-None-Match"):
        storage_at(s3.bucket()).create("file", b"")


def test_a_server_that_lets_simultaneous_writers_win_is_warned_of_and_probed_once(s3):
    storage, s3.overwrites = storage_at(s3.bucket(probed=False)), 1
    with pytest.warns(UserWarning, match="let 2 simultaneous writers"):
        assert storage.create("one", b"")
    s3.requests.clear()
    assert storage.create("other", b"")
    assert kinds(s3) == {"upload": 1}
    assert sorted(storage.listing("")) == ["one", "other"]


def test_a_file_that_is_too_large_for_one_request_is_refused_before_it_is_sent(s3, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate((5 << 30) + 1)
    with pytest.raises(Refusal, match="at most 5 GiB"):
        storage_at(s3.bucket()).create("large", tmp_path / "large")
    assert not s3.requests


# Checksums


@pytest.mark.parametrize(
    ("part_sizes", "readings"), [(None, 1), ([9], 1), ([5, 5], 1), ([5, 5, 1], 1), ([5, 6, 1], 2)], ids=str
)
def test_another_tools_object_is_read_once_if_its_etag_confirms_it_and_else_twice(s3, part_sizes, readings, tmp_path):
    parts = [random.Random(n).randbytes(size << 20) for n, size in enumerate(part_sizes or [9])]
    uri, whole = f"{s3.bucket()}/file", b"".join(parts)
    storage = storage_at(s3.put_in_parts(uri, parts) if part_sizes else s3.put(uri, whole))
    info = storage.stat()
    assert storage.checksum(info) == google_crc32c.value(whole)
    assert sum(request.size for request in s3.requests if request.ranged) == readings * len(whole)
    s3.faults("corrupt", most=2)
    storage.download(info, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == whole


def test_a_corrupted_reading_never_becomes_the_checksum(s3):
    storage = storage_at(s3.put(f"{s3.bucket()}/file", DATA))
    s3.faults("corrupt", most=3)
    assert storage.checksum(storage.stat()) == CRC32C
    assert s3.injected["corrupt"] == 3


@pytest.mark.parametrize(
    ("value", "suffix", "kind", "readings"),
    [(CRC32C, "", "FULL_OBJECT", 0), (1, "-2", "", 1), (1, "", "COMPOSITE", 1)],
)
def test_a_servers_own_crc32c_is_used_if_it_is_that_of_the_whole_object(s3, value, suffix, kind, readings):
    """SeaweedFS 4.18 keeps none, so the proxy adds the headers that AWS documents."""
    storage = storage_at(s3.put(f"{s3.bucket()}/file", DATA))
    stated = {"x-amz-checksum-crc32c": base64.b64encode(value.to_bytes(4)).decode() + suffix}
    s3.edit_headers = lambda _, headers: headers | stated | {"x-amz-checksum-type": kind}
    assert storage.checksum(storage.stat()) == CRC32C
    assert s3.downloaded() == readings * len(DATA)


def test_an_object_whose_etag_is_no_md5_is_checked_all_the_same(s3):
    """That is so for an object that is encrypted with a KMS key."""
    storage = storage_at(s3.bucket())
    storage.create("ours", DATA)
    s3.put(storage.uri("theirs"), DATA)
    s3.edit_headers = lambda _, headers: headers | {"Etag": f'"{"0" * 32}"', "ETag": f'"{"0" * 32}"'}
    for name, readings in {"ours": 2, "theirs": 3}.items():
        s3.faults("corrupt", most=1)
        assert storage.read(name) == DATA
        assert s3.downloaded(storage.uri(name)) == readings * len(DATA)


def test_another_version_is_noticed_even_if_the_server_ignores_if_match(s3):
    storage = storage_at(s3.put(f"{s3.bucket()}/file", DATA))
    info = storage.stat()
    s3.edit_headers = lambda _, headers: headers | {"Etag": '"other"', "ETag": '"other"'}
    with pytest.raises(ObjectGone):
        storage.read_range(info, 0, 10)


def test_a_sheet_that_was_uploaded_with_gzip_encoding_reads_as_itself(s3):
    root = s3.bucket()
    for folder in ("one", "other"):
        s3.put(f"{root}/{folder}/labels.csv", gzip.compress(b"slide_id,label\n"), ContentEncoding="gzip")
    assert uris.local_path(f"{root}/one/labels.csv").read_bytes() == b"slide_id,label\n"
    assert (uris.local_path(f"{root}/other") / "labels.csv").read_bytes() == b"slide_id,label\n"


# Requests


def test_an_unchanged_cohort_costs_no_request_for_a_slide_and_a_changed_slide_is_read_again(s3, plan, monkeypatch):
    monkeypatch.setattr(remote, "_SLICE_BYTES", 7)
    root, store = s3.bucket(), f"{s3.bucket()}/store"
    for number in range(20):
        s3.put(f"{root}/slides/{number}.ndpi", bytes([number]) * 10)

    def contents():
        s3.requests.clear()
        s3_backend._small_objects.clear()  # as in a new process
        return [slide.content for slide in plan("tile", store, f"{root}/slides", execute=False).plan.slides]

    first = contents()
    assert s3.downloaded(root) == 200
    assert contents() == first
    assert not [request for request in s3.requests if request.uri.endswith(".ndpi")]
    s3.put(f"{root}/slides/0.ndpi", b"other data")
    assert [new != old for new, old in zip(contents(), first, strict=True)] == [True] + [False] * 19
    assert s3.downloaded(root) == 10


def test_a_process_reads_each_manifest_once(s3):
    store, keys = Store(f"{s3.bucket()}/store"), [f"{number:02x}" for number in range(0, 256, 8)]
    for key in keys:
        store.ensure("stage", key, lambda _: {})
    for expected in ({"list": 16, "download": len(keys)}, {"list": 16}):
        s3.requests.clear()
        assert all(store.find_all("stage", keys))
        assert kinds(s3) == expected


# Credentials


def assert_readable(uri):
    """Makes each kind of request that reads."""
    storage = storage_at(uris.parent(uri))
    assert storage.children() == ["file"]
    assert storage.read("file") == uris.local_path(uri).read_bytes() == b"content"
    assert storage.read_range(storage.stat("file"), 1, 3) == b"on"
    assert storage.stat("absent") is None


def test_without_credentials_only_a_public_bucket_is_read(s3, configure, public):
    configure(**NO_KEYS)
    assert_readable(public)
    assert {request.token for request in s3.requests} == {None}
    with pytest.raises(Refusal, match=r"Cannot read .* without credentials. Set AWS_ACCESS_KEY_ID"):
        storage_at(s3.bucket()).stat("file")
    with pytest.raises(ReadOnly, match=r"Cannot write .* without credentials"):
        storage_at(uris.parent(public)).create("new", b"")


@pytest.mark.parametrize(
    ("variable", "code"),
    [("AWS_ACCESS_KEY_ID", "InvalidAccessKeyId"), ("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch")],
)
def test_wrong_credentials_are_refused_as_such_except_by_a_public_bucket(s3, configure, public, variable, code):
    configure(**{variable: "wrong"})
    storage = storage_at(s3.bucket())
    for use in (storage.stat, storage.children, storage.read, partial(storage.create, data=b"")):
        with pytest.raises(Refusal, match=f"the credentials are not valid.*{code}") as refusal:
            use("file")
        assert not isinstance(refusal.value, ReadOnly)
    assert_readable(public)


def test_a_store_that_may_only_be_read_serves_what_it_holds(s3, configure, plan, tmp_path):
    Store(str(tmp_path)).ensure("stage", "key", lambda _: {"n": 1})
    root = s3.bucket(probed=False)
    s3.upload(tmp_path, f"{root}/store")
    slide = s3.put(f"{root}/a.ndpi", b"slide")
    configure(AWS_ACCESS_KEY_ID="reader")
    run = plan("tile", f"{root}/store", slide, execute=False)
    assert run.store.find("stage", "key").facts == {"n": 1}
    with pytest.raises(ReadOnly, match="is read-only"):
        run.store.ensure("stage", "other", lambda _: {})
    with pytest.raises(ReadOnly, match="you need s3:PutObject and s3:DeleteObject"):
        storage_at(root).delete(["a.ndpi"])


def test_a_missing_bucket_is_named_with_its_server_and_is_not_created(s3, tmp_path):
    with pytest.raises(Refusal, match=f"no bucket named absent at {s3.url}"):
        storage_at("s3://absent").create("file", b"")
    assert "no bucket named absent" in refused("tile", "--slides", "s3://absent/slides", "--store", tmp_path)


def test_the_endpoint_region_and_keys_may_come_from_a_profile(s3, configure, tmp_path):
    uri = s3.put(f"{s3.bucket()}/file", b"content")
    (tmp_path / "config").write_text(f"[profile lab]\nregion = eu-west-1\nendpoint_url = {s3.url}\n")
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = reader\naws_secret_access_key = made-up\n")
    files = {"AWS_CONFIG_FILE": tmp_path / "config", "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "keys"}
    configure(**NO_KEYS, **files, AWS_ENDPOINT_URL=None, AWS_PROFILE="lab")
    client = s3_client.default_client()
    assert (client.meta.endpoint_url, client.meta.region_name) == (s3.url, "eu-west-1")  # before any request is made
    assert_readable(uri)
    assert {request.token for request in s3.requests} == {"reader"}

    configure(AWS_REGION="eu-west-2")
    assert s3_client.default_client().meta.region_name == "eu-west-2"
    configure(AWS_ENDPOINT_URL=s3.url, AWS_PROFILE="misspelt")
    with pytest.raises(Refusal, match=r"AWS settings cannot be used.*misspelt"):
        storage_at(uri).stat()


def test_a_metadata_server_that_never_answers_delays_a_process_once_and_briefly(configure, public):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        configure(**NO_KEYS, AWS_EC2_METADATA_SERVICE_ENDPOINT=address, AWS_EC2_METADATA_DISABLED="false")
        start = time.monotonic()
        assert_readable(public)
        assert 1 < time.monotonic() - start < 15


def test_botocore_is_not_imported_until_a_request_is_made():
    program = "import sys, cdnet.cli.main, cdnet.store.outputs; print('botocore' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
