"""Google Cloud Storage: every request is retried, every download checked, and every write create-only."""

import base64
import gzip
import itertools
import os
import re
import shutil
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import google_crc32c

from cdnet.errors import Refusal
from cdnet.parallel import thread_pool

T = TypeVar("T")
R = TypeVar("R")

SCHEME = "gs://"
REQUESTS = 32
"""How many are made at once."""

_TRIES, _QUIET_TRIES, _FIRST_WAIT_SECONDS = 12, 7, 0.1
_SLICE_BYTES = 8 << 20
_CHECKSUM_BYTES = 4 << 20
_COPY, _WRITER = "cdnet-copy", "cdnet-writer"
_MOST_COPIED_BYTES = 3000
"""An object this small is repeated in its own metadata, so that one listing reads a thousand."""
_FIELDS = "items(name,size,crc32c,md5Hash,generation,updated,contentEncoding,metadata),prefixes,nextPageToken"
_slices = threading.Semaphore(REQUESTS)


class BucketError(Refusal):
    """The service refused, or went on failing."""


class Gone(BucketError):
    """The object was deleted or replaced after it was looked up."""


@dataclass(frozen=True)
class Blob:
    """One generation of an object."""

    uri: str
    size: int
    crc32c: int | None
    """A listing leaves it out if the object is encrypted with its owner's key."""
    md5: str | None
    generation: int
    modified: float
    gzipped: bool
    data: bytes | None
    """The content, if the metadata holds it."""

    @classmethod
    def of(cls, found: Any) -> Self:
        crc32c = int.from_bytes(base64.b64decode(found.crc32c)) if found.crc32c else None
        copy = (found.metadata or {}).get(_COPY)
        data = base64.b64decode(copy) if copy else None
        return cls(
            uri=f"{SCHEME}{found.bucket.name}/{found.name}",
            size=found.size,
            crc32c=crc32c,
            md5=base64.b64decode(found.md5_hash).hex() if found.md5_hash else None,
            generation=found.generation,
            modified=found.updated.timestamp(),
            gzipped=found.content_encoding == "gzip",
            data=data if data and len(data) == found.size and crc32c in (None, google_crc32c.value(data)) else None,
        )


def split(uri: str) -> tuple[str, str]:
    """The bucket's name and the object's."""
    bucket, _, name = uri.removeprefix(SCHEME).partition("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*[a-z0-9]", bucket):
        raise Refusal(f"{uri} names no bucket. Write gs://BUCKET/PATH, with the bucket's name in lower case.")
    return bucket, name


def each(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for a function that waits for requests."""
    if len(items := list(items)) < 2:
        return [function(item) for item in items]
    with thread_pool(REQUESTS) as pool:
        return list(pool.map(function, items))


def stat(uri: str) -> Blob | None:
    bucket, name = split(uri)
    found = _request("read", uri, lambda: _client().bucket(bucket).get_blob(name, retry=None)) if name else None
    if found and not found.crc32c:
        raise BucketError(f"Cannot read {uri}: it is encrypted with a customer-supplied key, which is not supported.")
    return Blob.of(found) if found else None


def with_checksums(blobs: Sequence[Blob]) -> list[Blob]:
    """Listed objects, each with its CRC32C."""
    lacking = [blob.uri for blob in blobs if blob.crc32c is None]
    found = dict(zip(lacking, each(stat, lacking), strict=True))
    return [found.get(blob.uri) or blob for blob in blobs]


def listing(prefix: str, most: int | None = None) -> list[Blob]:
    """The objects whose URIs start with `prefix`."""
    return [Blob.of(found) for found in _list(prefix, max_results=most)[0]]


def children(folder: str) -> list[str]:
    """The names of the objects and folders directly in a folder."""
    blobs, folders = _list(prefix := folder.rstrip("/") + "/", delimiter="/")
    start = len(split(prefix)[1])
    return sorted({name[start:].rstrip("/") for name in (*folders, *(blob.name for blob in blobs))} - {""})


def read(uri: str) -> bytes | None:
    """The whole object, or None if there is none."""
    try:
        return _request("read", uri, lambda: _handle(uri).download_as_bytes(checksum="crc32c", retry=None))
    except Gone:
        return None


def read_range(blob: Blob, start: int, stop: int) -> bytes:
    """The service has no checksum for a range, so it is read until two readings agree."""
    seen: list[bytes] = []

    def twice() -> bytes:
        for _ in range(2):
            if (data := _unchecked(blob, start, stop)) in seen:
                return data
            seen.append(data)
        raise ConnectionError("its bytes differ from one reading to the next")

    return _request("read", blob.uri, twice)


def download(blob: Blob, path: Path, cancelled: threading.Event | None = None) -> None:
    """The file appears whole and checked, or not at all. Its slices are fetched side by side."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, [blob] = path.with_name(f".{uuid.uuid4().hex}"), with_checksums([blob])

    def fetch_slice(start: int) -> None:
        with _slices:
            if cancelled and cancelled.is_set():
                raise CancelledError
            stop = min(start + _SLICE_BYTES, blob.size)
            write_at(draft, start, _request("read", blob.uri, lambda: _unchecked(blob, start, stop)))

    def fetch() -> None:
        draft.touch()
        each(fetch_slice, range(0, blob.size, _SLICE_BYTES))
        if file_crc32c(draft) != blob.crc32c:
            raise ConnectionError("its bytes do not match their checksum")

    try:
        _request("read", blob.uri, fetch)
        if blob.gzipped:  # as `gcloud storage cp --gzip-local` leaves a sheet
            with gzip.open(draft) as packed:
                draft.unlink()
                with draft.open("wb") as plain:
                    shutil.copyfileobj(packed, plain)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def create(uri: str, content: bytes | Path) -> bool:
    """False if there already is such an object. The service checks the content before the object appears."""
    from google.api_core.exceptions import BadRequest, PreconditionFailed

    crc32c = file_crc32c(content) if isinstance(content, Path) else google_crc32c.value(content)
    metadata, tries = {_WRITER: uuid.uuid4().hex}, itertools.count()
    if isinstance(content, bytes) and 0 < len(content) <= _MOST_COPIED_BYTES:
        metadata[_COPY] = base64.b64encode(content).decode()

    def upload() -> bool:
        handle, is_retry = _handle(uri), next(tries) > 0
        handle.metadata, handle.crc32c = metadata, base64.b64encode(crc32c.to_bytes(4)).decode()
        options = {"if_generation_match": 0, "checksum": None, "retry": None}
        try:
            if isinstance(content, Path):
                handle.upload_from_filename(str(content), **options)
            else:
                handle.upload_from_string(content, **options)
        except PreconditionFailed:
            # If the answer to an earlier try was lost, the object in the way is our own.
            found = handle.bucket.get_blob(handle.name, retry=None) if is_retry else None
            return found is not None and (found.metadata or {}).get(_WRITER) == metadata[_WRITER]
        except BadRequest as error:
            if "CRC32C" in str(error):
                raise ConnectionError("it was corrupted on the way") from error
            raise
        return True

    return _request("write", uri, upload)


def delete(uri: str) -> None:
    from google.api_core.exceptions import NotFound

    def request() -> None:
        try:
            _handle(uri).delete(retry=None)
        except NotFound:
            return

    _request("delete", uri, request)


def file_crc32c(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHECKSUM_BYTES):
            checksum = google_crc32c.extend(checksum, chunk)
    return checksum


def write_at(path: Path | str, start: int, data: bytes) -> None:
    with Path(path).open("r+b") as file:
        file.seek(start)
        file.write(data)


def _unchecked(blob: Blob, start: int, stop: int) -> bytes:
    data = _handle(blob.uri, blob.generation).download_as_bytes(
        start=start, end=stop - 1, raw_download=True, single_shot_download=True, checksum=None, retry=None
    )
    if len(data) != stop - start:
        raise ConnectionError("the answer was cut short")
    return data


def _list(prefix: str, **options: Any) -> tuple[list[Any], set[str]]:
    bucket, name = split(prefix)
    blobs, folders, token = list[Any](), set[str](), None

    def page() -> str | None:
        pages = _client().list_blobs(bucket, prefix=name, page_token=token, fields=_FIELDS, retry=None, **options)
        blobs.extend(next(pages.pages))
        folders.update(pages.prefixes)
        return pages.next_page_token

    while (token := _request("list", prefix, page)) and not (options.get("max_results") and blobs):
        pass
    return blobs, folders


def _handle(uri: str, generation: int | None = None) -> Any:
    bucket, name = split(uri)
    return _client().bucket(bucket).blob(name, generation=generation)


def _request(verb: str, uri: str, call: Callable[[], T]) -> T:
    """Retries the whole of `call`. The client's own retries resume a cut download, and then skip its checksum."""
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
    from google.cloud.storage.retry import DEFAULT_RETRY

    failures = itertools.count(1)

    def checked() -> T:
        try:
            return call()
        except DataCorruption as error:
            raise ConnectionError("its bytes do not match their checksum") from error

    def give_up(error: Exception) -> None:
        if (tries := next(failures)) == _TRIES:
            raise BucketError(f"Cannot {verb} {uri}, after {_TRIES} tries: {error}") from error
        if tries == _QUIET_TRIES:
            warnings.warn(f"Requests to {SCHEME}{split(uri)[0]} are failing. Still trying.", stacklevel=1)

    try:
        return DEFAULT_RETRY.with_delay(initial=_FIRST_WAIT_SECONDS).with_timeout(None)(checked, give_up)()
    except exceptions.NotFound:
        if verb == "read":
            raise Gone(f"{uri} was deleted or replaced while it was being read.") from None
        raise BucketError(f"Cannot {verb} {uri}: there is no bucket named {split(uri)[0]}.") from None
    except (exceptions.Unauthorized, GoogleAuthError) as error:
        raise BucketError(
            f"Cannot {verb} {uri} without valid credentials. Run `gcloud auth application-default login` or, on a "
            f"cluster, grant the pods' service account access. ({error})"
        ) from None
    except exceptions.Forbidden as error:
        role = "objectViewer" if verb in ("read", "list") else "objectUser"
        raise BucketError(f"Cannot {verb} {uri}: it takes roles/storage.{role} on the bucket. ({error})") from None
    except (exceptions.GoogleAPIError, InvalidResponse) as error:
        raise BucketError(f"Cannot {verb} {uri}: {error}") from None


@cache
def _client() -> Any:
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud import storage
    from requests.adapters import HTTPAdapter

    # Else the client asks for each bucket's own metadata, which the object roles may not read.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    try:
        client = storage.Client(project=None)
    except DefaultCredentialsError:
        client = storage.Client.create_anonymous_client()  # enough for a public bucket
    for scheme in ("https://", "http://"):
        client._http.mount(scheme, HTTPAdapter(pool_maxsize=4 * REQUESTS))
    return client
