"""S3 for tests: a real SeaweedFS behind the fault proxy. Subprocesses find the proxy through the environment."""

import json
import socket
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from cdnet.store.backends import failures, s3_client
from cdnet.store.backends import s3 as s3_backend
from tests.fault_proxy import FaultProxy, Request, flip, send, split
from tests.servers import free_ports, serving, wait_for

SECRET = "made-up"
"""The secret of both access keys, `writer` and `reader`."""
PUBLIC_BUCKET = "public"
"""Anyone may read the bucket of this name."""
_IDENTITIES = [
    {"name": "writer", "credentials": [{"accessKey": "writer", "secretKey": SECRET}], "actions": ["Admin"]},
    {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": SECRET}], "actions": ["Read", "List"]},
    {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]},
]


class S3Service(FaultProxy):
    def __init__(self, port):
        from botocore.config import Config
        from botocore.session import Session

        super().__init__()
        self._port = port
        self.client = Session().create_client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id="writer",
            aws_secret_access_key=SECRET,
            config=Config(request_checksum_calculation="when_required"),
        )
        """Reaches the server without the proxy."""

    def reset(self):
        super().reset()
        self.overwrites = 0
        """This many writes replace an object in spite of If-None-Match."""
        self.edit_headers = lambda request, headers: headers
        """Changes the headers of each answer, to imitate another server."""

    @property
    def page_size(self):
        return s3_backend._PAGE_SIZE

    @page_size.setter
    def page_size(self, size):
        """A signed request cannot be changed, so the client itself has to ask for small pages."""
        s3_backend._PAGE_SIZE = size

    def bucket(self, name=None, probed=True):
        """Unless told otherwise, spares this process the probe of create-only writes, which can take two seconds."""
        name = name or f"bucket-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=name)
        if probed:
            s3_backend._probed_buckets.add(f"s3://{name}")
        return f"s3://{name}"

    def put(self, uri, data, **options):
        """Creates or replaces an object, as another tool would."""
        self.client.put_object(**_address(uri), Body=data, **options)
        return uri

    def put_in_parts(self, uri, parts):
        upload = _address(uri) | {"UploadId": self.client.create_multipart_upload(**_address(uri))["UploadId"]}
        sent = [
            {"PartNumber": number, "ETag": self.client.upload_part(**upload, PartNumber=number, Body=part)["ETag"]}
            for number, part in enumerate(parts, 1)
        ]
        self.client.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent})
        return uri

    def answer(self, method, path, headers, body):
        """Returns the status, headers and body to send, and the fault to send them with."""
        request = _describe(method, path, headers)
        with self._lock:
            self.requests.append(request)
            fault = self._pick_fault(request)
        if fault and fault.isdigit():
            error = b"<Error><Code>Injected</Code><Message>A fault</Message></Error>"
            return int(fault), {"Content-Length": len(error)}, error, None
        if fault == "corrupt" and request.kind == "upload" and body:
            body = flip(body, 0)
        headers.pop("Expect", None)  # The proxy has answered that.

        # No lock is held here, so simultaneous requests race on the server itself.
        status, answer_headers, content = send(self._port, method, path, headers, body)
        if status == 412 and request.kind == "upload":
            with self._lock:
                if self.overwrites:
                    self.overwrites -= 1
                    self.put(request.uri, body)
                    status, answer_headers, content = 200, {}, b""
        answer_headers.pop("Transfer-Encoding", None)
        return (
            status,
            self.edit_headers(request, answer_headers),
            self._outgoing(request, fault, status, content),
            fault,
        )


def _address(uri):
    return dict(zip(("Bucket", "Key"), split(uri), strict=True))


def _describe(method, path, headers):
    place = urlsplit(path)
    query = dict(parse_qsl(place.query))
    access_key = headers.get("Authorization", "").partition("Credential=")[2].partition("/")[0] or None
    if "list-type" in query:
        return Request("list", f"s3:/{place.path}/{query.get('prefix', '')}", False, token=access_key)
    kind = {"GET": "download", "HEAD": "stat", "PUT": "upload", "DELETE": "delete"}[method]
    return Request(kind, f"s3:/{unquote(place.path)}", "Range" in headers, token=access_key)


@contextmanager
def seaweedfs(folder):
    """Runs the server with all its listeners on loopback, and gives the port of its S3 API."""
    parts = ("master", "volume", "filer", "s3")
    options = [f"{part}.{port}" for part in parts for port in ("port", "port.grpc")]
    ports = dict(zip(options, free_ports(len(options)), strict=True))
    (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
    arguments = [
        *("-logtostderr", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-volume.max=9999", "-volume.minFreeSpace=0"),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
        *(f"-{option}={port}" for option, port in ports.items()),
    ]

    def is_listening():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    try:
        with serving("weed", *arguments, log=folder / "log") as server:
            wait_for(is_listening)
            yield ports["s3.port"]
    finally:
        for option, port in ports.items():  # It leaves a Unix socket for most ports, at a fixed path.
            Path(f"/tmp/seaweedfs-{option.replace('.port', '').replace('.', '-')}-{port}.sock").unlink(missing_ok=True)


def forget_clients():
    """Makes the next request read the environment again."""
    s3_client._client.cache_clear()
    failures._public_buckets.clear()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The service, for fixtures of wider scope than a test. It stays the session's endpoint once it has started."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1")  # Otherwise each bucket takes seven volumes.
        with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port:
            service = S3Service(port)
            patch.setenv("AWS_ENDPOINT_URL", service.url)
            patch.setenv("AWS_ACCESS_KEY_ID", "writer")
            patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
            patch.setattr(failures, "_FIRST_WAIT_SECONDS", 1e-4)
            forget_clients()
            yield service
            service.stop()


@pytest.fixture
def s3(s3_server):
    s3_server.reset()
    yield s3_server
    s3_server.reset()
