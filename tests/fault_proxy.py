"""A loopback proxy in front of a storage server. It records each request, and injects faults."""

import http.client
import random
import re
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FAULTS = ("429", "503", "cut", "corrupt", "lost")
"""`corrupt` flips a byte of a download or an upload; `lost` carries a request out and drops the answer."""


@dataclass
class Request:
    kind: str
    """One of download, stat, list, upload and delete."""
    uri: str
    ranged: bool
    size: int = 0
    """The number of bytes in the answer."""
    token: str | None = None


class FaultProxy:
    """A subclass knows one service's API. It provides `bucket`, `put` and `answer`."""

    def __init__(self):
        self._lock = threading.RLock()
        self._proxy = _Server(("127.0.0.1", 0), _Handler)
        self._proxy.service = self
        self.url = f"http://127.0.0.1:{self._proxy.server_port}"
        threading.Thread(target=self._proxy.serve_forever, args=(0.05,), daemon=True).start()
        self.reset()

    def reset(self):
        self.requests, self.injected = [], Counter()
        self.page_size, self.latency = 1000, 0.0
        self.faults()

    def faults(self, *kinds, share=1.0, only="", most=None, seed=0):
        """From now on, a `share` of the requests whose "KIND URI" matches `only` meet one of these, `most` in all.

        A kind is one of FAULTS or any HTTP status. `injected` counts them. With no kinds, faults end.
        """
        self._kinds, self._share, self._only, self._left = kinds, share, only, most
        self._random = random.Random(seed)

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

    def _pick_fault(self, request):
        if not self._kinds or self._left == 0 or not re.search(self._only, f"{request.kind} {request.uri}"):
            return None
        fault = self._random.choice(self._kinds)
        if self._random.random() >= self._share or (fault == "corrupt" and request.kind not in ("download", "upload")):
            return None
        self._left = self._left and self._left - 1
        self.injected[fault] += 1
        return fault

    def _outgoing(self, request, fault, status, body):
        """Records the size of an answer's body, and returns the body to send."""
        request.size = len(body)
        if fault == "corrupt" and request.kind == "download" and status < 300 and body:
            return flip(body, self._random.randrange(len(body)))
        return body


def send(port, method, path, headers, body):
    """Makes a request to a server on loopback, and returns its status, headers and body."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        return answer.status, dict(answer.headers), answer.read()
    finally:
        connection.close()


def split(uri):
    """Returns the bucket's name and the object's."""
    bucket, _, name = uri.partition("://")[2].partition("/")
    return bucket, name


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


class _Server(ThreadingHTTPServer):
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
        if self.command == "HEAD":
            body = b""
        else:
            headers = headers | {"Content-Length": len(body)}
        if fault != "lost":
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        if fault in ("lost", "cut"):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = relay
