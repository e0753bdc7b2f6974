"""A bucket's objects: looking them up, listing, reading and deleting them, and creating them. None is overwritten."""

import base64
import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import google_crc32c

from cdnet.parallel import map_concurrently
from cdnet.store.keys import file_crc32c
from cdnet.store.service import SCHEME, BucketError, Gone, handle, request, split

_COPY, _WRITER = "cdnet-copy", "cdnet-writer"
_MOST_COPIED_BYTES = 3000
"""An object this small is repeated in its own metadata, so that one listing reads a thousand."""
_FIELDS = "items(name,size,crc32c,md5Hash,generation,updated,contentEncoding,metadata),prefixes,nextPageToken"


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


def stat(uri: str) -> Blob | None:
    bucket, name = split(uri)
    found = request("read", uri, lambda client: client.bucket(bucket).get_blob(name, retry=None)) if name else None
    if found and not found.crc32c:
        raise BucketError(f"Cannot read {uri}: it is encrypted with a customer-supplied key, which is not supported.")
    return Blob.of(found) if found else None


def with_checksums(blobs: Sequence[Blob]) -> list[Blob]:
    """Listed objects, each with its CRC32C."""
    lacking = [blob.uri for blob in blobs if blob.crc32c is None]
    found = dict(zip(lacking, map_concurrently(stat, lacking), strict=True))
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

    def download(client: Any) -> bytes:
        return handle(client, uri).download_as_bytes(checksum="crc32c", retry=None)

    try:
        return request("read", uri, download)
    except Gone:
        return None


def create(uri: str, content: bytes | Path) -> bool:
    """False if there already is such an object. The service checks the content before the object appears."""
    from google.api_core.exceptions import BadRequest, PreconditionFailed

    crc32c = file_crc32c(content) if isinstance(content, Path) else google_crc32c.value(content)
    metadata = {_WRITER: uuid.uuid4().hex}
    unexplained_refusals = itertools.count()
    if isinstance(content, bytes) and 0 < len(content) <= _MOST_COPIED_BYTES:
        metadata[_COPY] = base64.b64encode(content).decode()

    def upload(client: Any) -> bool:
        target = handle(client, uri)
        target.metadata, target.crc32c = metadata, base64.b64encode(crc32c.to_bytes(4)).decode()
        options = {"if_generation_match": 0, "checksum": None, "retry": None}
        try:
            if isinstance(content, Path):
                target.upload_from_filename(str(content), **options)
            else:
                target.upload_from_string(content, **options)
        except PreconditionFailed as error:
            # The service gives this status, 412, both for an object in the way and for a policy of the bucket.
            if found := target.bucket.get_blob(target.name, retry=None):
                # If the answer to an earlier try was lost, the object in the way is our own.
                return (found.metadata or {}).get(_WRITER) == metadata[_WRITER]
            if next(unexplained_refusals) == 0:
                raise ConnectionError("the object in the way may just have been deleted") from error
            raise
        except BadRequest as error:
            if "CRC32C" in str(error):
                raise ConnectionError("it was corrupted on the way") from error
            raise
        return True

    return request("write", uri, upload)


def delete(uri: str) -> None:
    from google.api_core.exceptions import NotFound

    def remove(client: Any) -> None:
        try:
            handle(client, uri).delete(retry=None)
        except NotFound:
            return

    request("delete", uri, remove)


def _list(prefix: str, **options: Any) -> tuple[list[Any], set[str]]:
    bucket, name = split(prefix)
    blobs, folders, token = list[Any](), set[str](), None

    def page(client: Any) -> str | None:
        pages = client.list_blobs(bucket, prefix=name, page_token=token, fields=_FIELDS, retry=None, **options)
        blobs.extend(next(pages.pages))
        folders.update(pages.prefixes)
        return pages.next_page_token

    while (token := request("list", prefix, page)) and not (options.get("max_results") and blobs):
        pass
    return blobs, folders
