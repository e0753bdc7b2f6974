"""Storage in Google Cloud Storage. Google's libraries are slow to import, so they are imported at the first request."""

import base64
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import google_crc32c

from cdnet.parallel import REQUESTS
from cdnet.store.backends.failures import (
    READING_VERBS,
    BucketError,
    ObjectGone,
    WriteDenied,
    gone,
    read_with_any_client,
    retrying,
)
from cdnet.store.backends.remote import WRITER_FIELD, RemoteStorage, bucket_and_key
from cdnet.store.keys import file_crc32c
from cdnet.store.storage import ObjectInfo

T = TypeVar("T")

_SCHEME = "gs://"
_LISTED_FIELDS = "items(name,size,crc32c,md5Hash,generation,updated,contentEncoding,metadata),prefixes,nextPageToken"
_COPY_FIELD = "cdnet-copy"
_MAX_COPIED_BYTES = 3000
"""An object this small is repeated in its own metadata, so that one listing reads a thousand manifests."""


class GcsStorage(RemoteStorage):
    """An object's `version` is its generation. A listing has no checksum for an object with a Cloud KMS key."""

    def stat(self, name: str = "") -> ObjectInfo | None:
        uri = self.uri(name)
        bucket, key = bucket_and_key(uri)
        if not key:
            return None
        blob = _request("read", uri, lambda client: client.bucket(bucket).get_blob(key, retry=None))
        if blob is None:
            return None
        if not blob.crc32c:
            raise BucketError(
                f"Cannot read {uri}: it is encrypted with a customer-supplied key, which is not supported."
            )
        return _describe(blob)

    def scan(self, prefix: str, limit: int | None = None) -> list[ObjectInfo]:
        blobs, _ = _list(f"{self.root}/{prefix}", max_results=limit)
        return [_describe(blob) for blob in blobs]

    def read(self, name: str) -> bytes | None:
        uri = self.uri(name)

        def download(client: Any) -> bytes:
            return _blob(client, uri).download_as_bytes(checksum="crc32c", retry=None)

        try:
            return _request("read", uri, download)
        except ObjectGone:
            return None

    def create(self, name: str, data: bytes | Path) -> bool:
        """Sends the checksum along, so that the service checks the content before the object appears."""
        from google.api_core.exceptions import BadRequest, PreconditionFailed

        uri = self.uri(name)
        crc32c = file_crc32c(data) if isinstance(data, Path) else google_crc32c.value(data)
        writer = uuid.uuid4().hex
        metadata = {WRITER_FIELD: writer}
        if isinstance(data, bytes) and 0 < len(data) <= _MAX_COPIED_BYTES:
            metadata[_COPY_FIELD] = base64.b64encode(data).decode()
        was_refused = False

        def upload(client: Any) -> bool:
            nonlocal was_refused
            blob = _blob(client, uri)
            blob.metadata = metadata
            blob.crc32c = base64.b64encode(crc32c.to_bytes(4)).decode()
            send = blob.upload_from_filename if isinstance(data, Path) else blob.upload_from_string
            try:
                send(data, if_generation_match=0, checksum=None, retry=None)
            except PreconditionFailed as error:
                # The service gives this status, 412, both for an existing object and for a policy of the bucket.
                existing = blob.bucket.get_blob(blob.name, retry=None)
                if existing:
                    # If the answer to an earlier try was lost, the existing object is our own.
                    return (existing.metadata or {}).get(WRITER_FIELD) == writer
                if was_refused:
                    raise
                was_refused = True
                raise ConnectionError("an object of that name may just have been deleted") from error
            except BadRequest as error:
                if "CRC32C" in str(error):  # The service has no error code for a wrong checksum.
                    raise ConnectionError("it was corrupted on the way") from error
                raise
            return True

        return _request("write", uri, upload)

    def _get_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        def download(client: Any) -> bytes:
            data = _blob(client, info.uri, info.version).download_as_bytes(
                start=start, end=stop - 1, raw_download=True, single_shot_download=True, checksum=None, retry=None
            )
            if len(data) != stop - start:
                raise ConnectionError("the answer was cut short")
            return data

        return _request("read", info.uri, download)

    def _delete_object(self, name: str) -> None:
        from google.api_core.exceptions import NotFound

        uri = f"{self.root}/{name}"  # A folder's marker keeps its final slash.

        def delete(client: Any) -> None:
            with suppress(NotFound):
                _blob(client, uri).delete(retry=None)

        _request("delete", uri, delete)

    def _keys_directly_under(self, prefix: str) -> set[str]:
        blobs, folders = _list(prefix, delimiter="/")
        return folders | {blob.name for blob in blobs}


# Objects


def _blob(client: Any, uri: str, generation: int | str | None = None) -> Any:
    bucket, key = bucket_and_key(uri)
    return client.bucket(bucket).blob(key, generation=generation)


def _describe(blob: Any) -> ObjectInfo:
    crc32c = int.from_bytes(base64.b64decode(blob.crc32c)) if blob.crc32c else None
    copy = base64.b64decode((blob.metadata or {}).get(_COPY_FIELD, ""))
    is_true_copy = copy and len(copy) == blob.size and crc32c in (None, google_crc32c.value(copy))
    return ObjectInfo(
        uri=f"{_SCHEME}{blob.bucket.name}/{blob.name}",
        size=blob.size,
        modified=blob.updated.timestamp(),
        stamp=(blob.size, blob.generation),
        version=blob.generation,
        crc32c=crc32c,
        md5=base64.b64decode(blob.md5_hash).hex() if blob.md5_hash else None,
        is_gzipped=blob.content_encoding == "gzip",  # `gcloud storage cp --gzip-local` leaves a sheet so.
        data=copy if is_true_copy else None,
    )


def _list(prefix: str, **options: Any) -> tuple[list[Any], set[str]]:
    """Returns the blobs under a URI prefix and, given a delimiter, the folders' keys. Each page is retried alone."""
    bucket, key = bucket_and_key(prefix)
    blobs: list[Any] = []
    folders: set[str] = set()
    token = None

    def read_page(client: Any) -> str | None:
        answer = client.list_blobs(bucket, prefix=key, page_token=token, fields=_LISTED_FIELDS, retry=None, **options)
        blobs.extend(next(answer.pages))
        folders.update(answer.prefixes)
        return answer.next_page_token

    while True:
        token = _request("list", prefix, read_page)
        if not token or (blobs and options.get("max_results")):
            return blobs, folders


# Requests


def _request(verb: str, uri: str, call: Callable[[Any], T]) -> T:
    """Passes a client to `call`, and retries the whole call. A lasting failure is refused with its cause.

    The client's own retries are not used: they resume a cut download, and then skip its checksum.
    """
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError, RefreshError
    from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
    from google.cloud.storage.retry import DEFAULT_RETRY

    bucket, _ = bucket_and_key(uri)
    is_reading = verb in READING_VERBS
    failed = f"Cannot {verb} {uri}"
    # Without uniform access, even a public bucket answers Workload Identity with 412.
    refusals = (exceptions.Unauthorized, exceptions.Forbidden, exceptions.PreconditionFailed, RefreshError)

    def call_once() -> T:
        try:
            if is_reading:
                return read_with_any_client(uri, call, default_client, anonymous_client, refusals)
            return call(default_client())
        except DataCorruption as error:
            raise ConnectionError("its bytes do not match their checksum") from error

    def on_passing_failure(error: Exception) -> None:
        raise ConnectionError(str(error)) from error

    try:
        # Google's policy only says which failures pass: `retrying` does the waiting and the counting.
        return retrying(verb, uri, DEFAULT_RETRY(call_once, on_passing_failure))
    except exceptions.NotFound:
        if verb == "read":
            raise gone(uri) from None
        raise BucketError(f"{failed}: there is no bucket named {bucket}.") from None
    except (exceptions.Unauthorized, GoogleAuthError) as error:
        raise BucketError(
            f"{failed} without valid credentials. Run `gcloud auth application-default login` or, on a "
            f"cluster, grant the pods' service account access. ({error})"
        ) from None
    except exceptions.Forbidden as error:
        if is_reading:
            raise BucketError(f"{failed}: you need roles/storage.objectViewer on the bucket. ({error})") from None
        raise WriteDenied(f"{failed}: you need roles/storage.objectUser on the bucket. ({error})") from None
    except exceptions.PreconditionFailed as error:
        raise BucketError(
            f"{failed}: a policy of the bucket forbids it. If you use Workload Identity, turn on the "
            f"bucket's uniform bucket-level access. ({error})"
        ) from None
    except (exceptions.GoogleAPIError, InvalidResponse) as error:
        raise BucketError(f"{failed}: {error}") from None


# Credentials


@cache
def default_client() -> Any:
    """Returns the client with Application Default Credentials or, if there are none, the anonymous client."""
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud import storage

    # Otherwise the client asks for each bucket's own metadata, which the object roles may not read.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    try:
        return _with_large_pool(storage.Client(project=None))
    except DefaultCredentialsError:
        return anonymous_client()


@cache
def anonymous_client() -> Any:
    from google.cloud import storage

    client = storage.Client.create_anonymous_client()
    client._http._refresh_status_codes = ()  # Otherwise a 401 is reported as a failure to refresh credentials.
    return _with_large_pool(client)


def _with_large_pool(client: Any) -> Any:
    from requests.adapters import HTTPAdapter

    for scheme in ("https://", "http://"):
        client._http.mount(scheme, HTTPAdapter(pool_maxsize=4 * REQUESTS))
    return client
