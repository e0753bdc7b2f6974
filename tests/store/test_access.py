"""Credentials, and their absence. The client does not know that it talks to an emulator, so it looks for them."""

from functools import partial

import google.auth
import pytest
from google.oauth2.credentials import Credentials

from cdnet.errors import Refusal
from cdnet.operations.demo import draw_cohort
from cdnet.store import uris
from cdnet.store.backends import storage_at
from cdnet.store.outputs import Store
from tests.buckets import FEDERATED_TOKEN, Access, forget_clients
from tests.support import by_slide, cdnet


@pytest.fixture
def service(gcs, monkeypatch, tmp_path):
    """The emulator in the real service's place, on a machine where nobody has logged in."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", gcs.url)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "gcloud"))
    forget_clients()
    yield gcs
    forget_clients()


@pytest.fixture
def log_in(monkeypatch):
    """Makes a token the default credentials. They cannot be refreshed, so None is a login that has expired."""

    def log_in(token):
        monkeypatch.setattr(google.auth, "default", lambda **_: (Credentials(token), None))

    return log_in


def assert_readable(root):
    """Makes each kind of request that reads."""
    storage = storage_at(root)
    assert storage.children() == ["file"]
    assert storage.read("file") == b"content"
    assert storage.read_range(storage.stat("file"), 1, 3) == b"on"
    assert uris.local_path(f"{root}/file").read_bytes() == b"content"
    assert storage.stat("absent") is None


def test_the_command_tiles_a_public_buckets_slides_without_credentials(service, tmp_path):
    draw_cohort(tmp_path, patients=1)
    slides = service.upload(tmp_path / "slides", service.bucket(access=Access(public="")))
    result = cdnet("tile", "--slides", slides, "--store", tmp_path / "store", "--preset", "tiny", new_interpreter=True)
    assert [row["n_tiles"] for row in by_slide(result["slides"]).values()] == [4, 4]
    assert {request.token for request in service.requests} == {None}


def test_without_credentials_only_public_objects_are_read(service):
    public, private = service.bucket(access=Access(public="")), service.bucket(access=Access())
    service.put(f"{public}/file", b"content")
    assert_readable(public)
    with pytest.raises(Refusal, match=r"Cannot list .*gcloud auth application-default login.*401"):
        storage_at(private).children()
    with pytest.raises(Refusal, match=r"Cannot write .*gcloud auth application-default login.*401"):
        storage_at(public).create("new", b"")


@pytest.mark.parametrize("token", [FEDERATED_TOKEN, None], ids=["workload identity", "expired login"])
def test_a_public_bucket_that_refuses_the_credentials_is_read_without_them(service, log_in, token):
    log_in(token)
    root = service.bucket(access=Access(public="", uniform=False))
    service.put(f"{root}/file", b"content")
    assert_readable(root)
    assert not any(request.token for request in service.requests[1:])


@pytest.mark.parametrize("status", ["401", "403"])
def test_other_refusals_of_the_credentials_also_lead_to_an_anonymous_read(service, log_in, status):
    log_in("made-up")
    uri = service.put(f"{service.bucket(access=Access(public=''))}/file", b"content")
    service.faults(status, most=1)
    assert storage_at(uri).read("") == b"content"
    assert [request.token for request in service.requests] == ["made-up", None]


def test_writes_and_private_objects_keep_the_credentials(service, log_in):
    log_in("made-up")
    mixed = service.bucket(access=Access(public="open/", members=("made-up",)))
    private = service.bucket(access=Access(members=("made-up",)))
    service.put(f"{mixed}/open/file", b"open")
    service.faults("403", most=1)
    assert storage_at(mixed).read("open/file") == b"open"

    service.requests.clear()
    for root in (mixed, private):
        assert storage_at(root).create("file", b"content")
    storage_at(mixed).delete(["open/file"])
    assert_readable(private)
    assert {request.token for request in service.requests} == {"made-up"}
    assert storage_at(mixed).read("file") == b"content"


def test_a_private_bucket_is_refused_for_the_reason_that_the_credentials_were(service, log_in):
    log_in(FEDERATED_TOKEN)
    with pytest.raises(Refusal, match="objectViewer"):
        storage_at(service.bucket(access=Access())).children()
    root = service.bucket(access=Access(members=(FEDERATED_TOKEN,), uniform=False))
    storage = storage_at(root)
    for use in (storage.children, storage.read, lambda name: storage.delete([name]), partial(storage.create, data=b"")):
        with pytest.raises(Refusal, match="turn on the bucket's uniform bucket-level access"):
            use("file")


def test_an_upload_that_a_policy_forbids_is_not_taken_for_an_object_that_exists(gcs):
    store = Store(gcs.bucket())
    gcs.faults("412", only="upload", most=50)  # with no end to them, a commit that loops would hang the test
    with pytest.raises(Refusal, match="a policy of the bucket forbids it"):
        store.ensure("stage", "key", lambda _: {})
    assert gcs.injected["412"] == 2


def test_an_upload_succeeds_if_the_object_in_its_way_is_deleted_meanwhile(gcs):
    uri = f"{gcs.bucket()}/file"
    gcs.faults("412", only="upload", most=1)
    assert storage_at(uri).create("", b"content")
    assert storage_at(uri).read("") == b"content"
