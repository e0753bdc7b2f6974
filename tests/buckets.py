"""Google Cloud Storage for tests: gcp-storage-emulator, behind a proxy that adds what it lacks and injects faults.

The emulator ignores credentials, preconditions and generations and never pages a listing, so the proxy does those
as the service documents them. Both listen on loopback, in this process; subprocesses find them through the environment.
"""

import http.client
import json
import logging
import re
import uuid
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from cdnet.store.backends import failures
from cdnet.store.backends import gcs as gcs_backend
from tests.fault_proxy import FaultProxy, Request, flip, send, split

FEDERATED_TOKEN = "made-up-federated"
"""Stands for a token of Workload Identity."""
_NEEDS_UNIFORM_ACCESS = (
    "The type of authentication token used for this request requires that Uniform Bucket Level Access be enabled."
)


@dataclass
class Access:
    """Who may use a bucket. One that is given none takes every request, as the emulator does."""

    public: str | None = None
    """Anyone may read the objects whose names start with this: all of them, if it is empty."""
    members: tuple[str, ...] = ()
    """The tokens that may read and write."""
    uniform: bool = True

    def refusal(self, request):
        """Returns the service's answer if it does not allow the request."""
        if request.token == FEDERATED_TOKEN and not self.uniform:
            return _error(412, _NEEDS_UNIFORM_ACCESS)
        is_public = self.public is not None and split(request.uri)[1].startswith(self.public)
        if request.token in self.members or (is_public and request.kind not in ("upload", "delete")):
            return None
        return _error(403 if request.token else 401)


class Service(FaultProxy):
    def __init__(self):
        from gcp_storage_emulator.server import create_server

        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        self._emulator = create_server("127.0.0.1", 0, in_memory=True)
        self._emulator._storage._write_config_to_file = lambda: None  # else each write takes longer than the last
        self._emulator._api.daemon = True
        self._emulator.start()
        self._uploads, self._access = {}, {}
        super().__init__()

    def reset(self):
        super().reset()
        self.lists_checksums = True  # not so for objects that are encrypted with a Cloud KMS key

    def bucket(self, name=None, access=None):
        name = name or f"bucket-{uuid.uuid4().hex[:8]}"
        self.forward("POST", "/storage/v1/b", {"Content-Type": "application/json"}, json.dumps({"name": name}))
        self._access[name] = access
        return f"gs://{name}"

    def put(self, uri, data):
        """Creates or replaces an object, bypassing the proxy."""
        root, name = split(uri)
        path = f"/upload/storage/v1/b/{root}/o?uploadType=resumable&name={quote(name, safe='')}"
        _, headers, _ = self.forward("POST", path, {}, b"")
        where = urlsplit(headers["Location"])
        extent = f"bytes 0-{len(data) - 1}/{len(data)}" if data else "bytes */0"
        assert self.forward("PUT", f"{where.path}?{where.query}", {"Content-Range": extent}, data)[0] == 200
        return uri

    def stop(self):
        super().stop()
        self._emulator.stop()

    def forward(self, method, path, headers, body):
        with self._lock:
            return send(self._emulator._api._httpd.server_port, method, path, headers, body)

    def answer(self, method, path, headers, body):
        """Returns the status, headers and body to send, and the fault to send them with."""
        query = dict(parse_qsl(urlsplit(path).query))
        with self._lock:
            request = self._describe(method, path, query, headers, body)
            request.token = {name.lower(): value.split(" ")[-1] for name, value in headers.items()}.get("authorization")
            self.requests.append(request)
            access = self._access.get(split(request.uri)[0])
            if access and (refusal := access.refusal(request)):
                return *refusal, None
            fault = self._pick_fault(request)
            if fault and fault.isdigit():
                return *_error(int(fault)), None
            if fault == "corrupt" and request.kind == "upload":
                body = self._corrupt_upload(query, body)
            status, headers, body = self._serve(request, method, path, query, headers, body)
            return status, headers, self._outgoing(request, fault, status, body), fault

    def _describe(self, method, path, query, headers, body):
        root, name = re.search(r"/b/([^/?]+)(?:/o/?([^?]*))?", path).groups()
        name = unquote(name or "")
        if method in ("POST", "PUT"):
            if "upload_id" in query:
                return Request("upload", self._uploads[query["upload_id"]], False)
            metadata = body.split(b"\r\n\r\n")[1].split(b"\r\n")[0] if query["uploadType"] == "multipart" else body
            return Request("upload", f"gs://{root}/{json.loads(metadata)['name']}", False)
        kind = "delete" if method == "DELETE" else "download" if "alt" in query else "stat" if name else "list"
        ranged = "range" in map(str.lower, headers)
        return Request(kind, f"gs://{root}/{name or query.get('prefix', '')}", ranged)

    def _corrupt_upload(self, query, body):
        if "upload_id" in query:
            return flip(body, 0) if body else body
        last = body.rfind(b"\r\n--") - 1
        return (
            flip(body, last)
            if query["uploadType"] == "multipart" and body[last - 3 : last + 1] != b"\r\n\r\n"
            else body
        )

    def _serve(self, request, method, path, query, headers, body):
        if query.get("ifGenerationMatch") == "0" and self._generation(request.uri):
            return _error(412)
        if query.get("generation") and query["generation"] != self._generation(request.uri):
            return _error(404)
        status, headers, body = self.forward(method, path, headers, body)
        if "Location" in headers:
            self._uploads[dict(parse_qsl(urlsplit(headers["Location"]).query))["upload_id"]] = request.uri
        if request.kind == "list" and status == 200:
            listed = json.loads(body)
            items = [item for item in listed["items"] if item["name"] > query.get("pageToken", "")]
            listed["items"] = items[: min(self.page_size, int(query.get("maxResults", self.page_size)))]
            if len(listed["items"]) < len(items):
                listed["nextPageToken"] = listed["items"][-1]["name"]
            for item in [] if self.lists_checksums else listed["items"]:
                del item["crc32c"], item["md5Hash"]
            body = json.dumps(listed).encode()
        return status, headers, body

    def _generation(self, uri):
        root, name = split(uri)
        return self._emulator._storage.objects.get(root, {}).get(name, {}).get("generation")


def _error(status, message=None):
    body = {"error": {"code": status, "message": message or http.client.responses[status]}}
    return status, {"Content-Type": "application/json"}, json.dumps(body).encode()


def forget_clients():
    """Makes the next request read the environment again."""
    gcs_backend.default_client.cache_clear()
    gcs_backend.anonymous_client.cache_clear()


@pytest.fixture(scope="session")
def gcs_server():
    """The service, for fixtures of wider scope than a test. It stays the session's storage host once it has started."""
    service = Service()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", service.url)
        patch.setattr(failures, "_FIRST_WAIT_SECONDS", 1e-4)
        forget_clients()
        yield service
    service.stop()


@pytest.fixture
def gcs(gcs_server):
    gcs_server.reset()
    yield gcs_server
    gcs_server.reset()
