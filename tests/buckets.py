"""Google Cloud Storage for tests: gcp-storage-emulator, behind a proxy that adds what it lacks and injects faults.

The emulator ignores credentials, preconditions and generations and never pages a listing, so the proxy does those
as the service documents them. Both listen on loopback, in this process; subprocesses find them through the environment.
"""

import http.client
import json
import logging
import random
import re
import socket
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from cdnet.store.backends import gcs as gcs_backend

FAULTS = ("429", "503", "cut", "corrupt", "lost")
"""`corrupt` flips a byte of a download or an upload; `lost` carries a request out and drops the answer."""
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
        is_public = self.public is not None and _split(request.uri)[1].startswith(self.public)
        if request.token in self.members or (is_public and request.kind not in ("upload", "delete")):
            return None
        return _error(403 if request.token else 401)


@dataclass
class Request:
    kind: str
    """One of download, stat, list, upload and delete."""
    uri: str
    ranged: bool
    size: int = 0
    """The number of bytes in the answer."""
    token: str | None = None


class Service:
    def __init__(self):
        from gcp_storage_emulator.server import create_server

        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        self._emulator = create_server("127.0.0.1", 0, in_memory=True)
        self._emulator._storage._write_config_to_file = lambda: None  # else each write takes longer than the last
        self._emulator._api.daemon = True
        self._emulator.start()
        self._lock, self._uploads = threading.RLock(), {}
        self._access = {}
        self._proxy = _Proxy(("127.0.0.1", 0), _Handler)
        self._proxy.service = self
        self.url = f"http://127.0.0.1:{self._proxy.server_port}"
        threading.Thread(target=self._proxy.serve_forever, args=(0.05,), daemon=True).start()
        self.reset()

    def reset(self):
        self.requests, self.injected = [], Counter()
        self.page_size, self.latency = 1000, 0.0
        self.lists_checksums = True  # not so for objects that are encrypted with a Cloud KMS key
        self.faults()

    def faults(self, *kinds, share=1.0, only="", most=None, seed=0):
        """From now on, a `share` of the requests whose "KIND URI" matches `only` meet one of these, `most` in all.

        A kind is one of FAULTS or any HTTP status. `injected` counts them. With no kinds, faults end.
        """
        self._kinds, self._share, self._only, self._left = kinds, share, only, most
        self._random = random.Random(seed)

    def bucket(self, name=None, access=None):
        name = name or f"bucket-{uuid.uuid4().hex[:8]}"
        self.forward("POST", "/storage/v1/b", {"Content-Type": "application/json"}, json.dumps({"name": name}))
        self._access[name] = access
        return f"gs://{name}"

    def put(self, uri, data):
        """Creates or replaces an object, bypassing the proxy."""
        root, name = _split(uri)
        path = f"/upload/storage/v1/b/{root}/o?uploadType=resumable&name={quote(name, safe='')}"
        _, headers, _ = self.forward("POST", path, {}, b"")
        where = urlsplit(headers["Location"])
        extent = f"bytes 0-{len(data) - 1}/{len(data)}" if data else "bytes */0"
        assert self.forward("PUT", f"{where.path}?{where.query}", {"Content-Range": extent}, data)[0] == 200
        return uri

    def upload(self, source, uri):
        """Uploads a file, or all that is under a folder."""
        for path in [source] if Path(source).is_file() else Path(source).rglob("*"):
            if Path(path).is_file():
                self.put(f"{uri}/{Path(path).relative_to(source)}".removesuffix("/."), Path(path).read_bytes())
        return uri

    def downloaded(self, prefix=""):
        """Returns how many bytes of content were sent from under this URI."""
        return sum(r.size for r in self.requests if r.kind == "download" and r.uri.startswith(prefix))

    def stop(self):
        self._proxy.shutdown()
        self._proxy.server_close()
        self._emulator.stop()

    def forward(self, method, path, headers, body):
        with self._lock:
            connection = http.client.HTTPConnection("127.0.0.1", self._emulator._api._httpd.server_port)
            try:
                connection.request(method, path, body, headers)
                answer = connection.getresponse()
                return answer.status, dict(answer.headers), answer.read()
            finally:
                connection.close()

    def answer(self, method, path, headers, body):
        """Returns the status, headers and body to send, and the fault to send them with."""
        query = dict(parse_qsl(urlsplit(path).query))
        with self._lock:
            request = self._describe(method, path, query, headers, body)
            request.token = {name.lower(): value.split(" ")[-1] for name, value in headers.items()}.get("authorization")
            self.requests.append(request)
            access = self._access.get(_split(request.uri)[0])
            if access and (refusal := access.refusal(request)):
                return *refusal, None
            fault = self._pick_fault(request)
            if fault and fault.isdigit():
                return *_error(int(fault)), None
            if fault == "corrupt" and request.kind == "upload":
                body = self._corrupt_upload(query, body)
            status, headers, body = self._serve(request, method, path, query, headers, body)
            request.size = len(body)
            if fault == "corrupt" and request.kind == "download" and status < 300 and body:
                body = _flip(body, self._random.randrange(len(body)))
            return status, headers, body, fault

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

    def _pick_fault(self, request):
        if not self._kinds or self._left == 0 or not re.search(self._only, f"{request.kind} {request.uri}"):
            return None
        fault = self._random.choice(self._kinds)
        if self._random.random() >= self._share or (fault == "corrupt" and request.kind not in ("download", "upload")):
            return None
        self._left = self._left and self._left - 1
        self.injected[fault] += 1
        return fault

    def _corrupt_upload(self, query, body):
        if "upload_id" in query:
            return _flip(body, 0) if body else body
        last = body.rfind(b"\r\n--") - 1
        return (
            _flip(body, last)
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
        root, name = _split(uri)
        return self._emulator._storage.objects.get(root, {}).get(name, {}).get("generation")


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """A client that is killed in mid-request is no error."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        service, length = self.server.service, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The client was killed, and the emulator would wait for the rest for ever.
            self.close_connection = True
            return
        time.sleep(service.latency)
        status, headers, body, fault = service.answer(self.command, self.path, dict(self.headers), body)
        if fault != "lost":
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        if fault in ("lost", "cut"):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_POST = do_PUT = do_DELETE = relay


def _split(uri):
    """Returns the bucket's name and the object's."""
    bucket, _, name = uri.removeprefix("gs://").partition("/")
    return bucket, name


def _error(status, message=None):
    body = {"error": {"code": status, "message": message or http.client.responses[status]}}
    return status, {"Content-Type": "application/json"}, json.dumps(body).encode()


def _flip(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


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
        patch.setattr(gcs_backend, "_FIRST_WAIT_SECONDS", 1e-4)
        forget_clients()
        yield service
    service.stop()


@pytest.fixture
def gcs(gcs_server):
    gcs_server.reset()
    yield gcs_server
    gcs_server.reset()
