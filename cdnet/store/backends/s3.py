"""Storage in Amazon S3, or on a server that has its API, such as SeaweedFS, MinIO or Ceph."""

import base64
import hashlib
import io
import threading
import uuid
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import google_crc32c

from cdnet.parallel import map_concurrently
from cdnet.store.backends.content_check import ContentCheck, Stated
from cdnet.store.backends.failures import BucketError, gone
from cdnet.store.backends.remote import WRITER_FIELD, RemoteStorage, bucket_and_key, split
from cdnet.store.backends.s3_client import code_of, request, status_of
from cdnet.store.keys import digest, file_chunks
from cdnet.store.storage import ObjectInfo

_CHECKSUM_FIELD = "cdnet-crc32c"
"""Not every server keeps a CRC32C of its own, so an object that cdnet writes has one in its metadata."""
_PAGE_SIZE = 1000
_MAX_UPLOAD_BYTES = 5 << 30
"""The most that S3 takes in one request."""
_MAX_KEPT_BYTES = 3000
_PROBE_WRITERS = 4

_small_objects: dict[tuple[str, str], bytes] = {}
"""The small objects that this process has read, by URI and ETag. A run looks up each manifest many times."""
_probed_buckets: set[str] = set()
_probing = threading.Lock()


class S3Storage(RemoteStorage):
    """An object's `version` is its ETag. A listing gives no checksums, and a lookup gives one only for some objects."""

    def stat(self, name: str = "") -> ObjectInfo | None:
        uri = self.uri(name)
        if not split(uri)[1]:
            return None
        head = request("read", uri, lambda client: _head(client, uri))
        if head is None:
            return None
        info = _describe(uri, head["ContentLength"], head)
        return info._replace(crc32c=_stated_crc32c(head), is_gzipped=head.get("ContentEncoding") == "gzip")

    def scan(self, prefix: str, limit: int | None = None) -> list[ObjectInfo]:
        root, _ = split(self.root)
        found: list[ObjectInfo] = []
        for page in _pages(f"{self.root}/{prefix}", MaxKeys=limit or _PAGE_SIZE):
            found += [_describe(f"{root}/{entry['Key']}", entry["Size"], entry) for entry in page.get("Contents", [])]
            if limit and found:
                break
        return found

    def read(self, name: str) -> bytes | None:
        from botocore.exceptions import ClientError

        uri = self.uri(name)
        check = ContentCheck()

        def download(client: Any) -> bytes | None:
            try:
                answer = client.get_object(**_address(uri))
            except ClientError as error:
                if code_of(error) == "NoSuchKey":
                    return None
                raise
            data = answer["Body"].read()
            check.confirm([data], Stated(_stated_crc32c(answer), _etag(answer)))
            if len(data) <= _MAX_KEPT_BYTES:
                _small_objects[uri, _etag(answer)] = data
            return data

        return request("read", uri, download)

    def create(self, name: str, data: bytes | Path) -> bool:
        uri = self.uri(name)
        if isinstance(data, Path) and data.stat().st_size > _MAX_UPLOAD_BYTES:
            raise BucketError(
                f"Cannot write {uri}: it has {data.stat().st_size:,} bytes, and cdnet writes at most 5 GiB to one "
                "S3 object. Use a folder as the store."
            )
        bucket, _ = split(uri)
        with _probing:
            if bucket not in _probed_buckets:
                self._require_create_only_writes()
                _probed_buckets.add(bucket)
        return _put(uri, data)

    def _require_create_only_writes(self) -> None:
        """Has several writers create one name at once, since some servers ignore If-None-Match without a word."""
        self.scan(".probe-", limit=1)  # This refuses a missing bucket, which SeaweedFS would create on a write.
        name = f".probe-{uuid.uuid4().hex}"
        uri = self.uri(name)
        winners = sum(map_concurrently(lambda _: _put(uri, b"probe"), range(_PROBE_WRITERS)))
        replaces_objects = winners > 1 and _put(uri, b"probe")
        with suppress(BucketError):
            self._delete_object(name)
        if replaces_objects:
            raise _no_create_only_writes(self.root)
        if winners > 1:
            warnings.warn(
                f"The server of {self.root} let {winners} simultaneous writers create the same object. "
                "Use this store for one run at a time, or upgrade the server (SeaweedFS to 4.18 or later).",
                stacklevel=1,
            )

    def _keys_directly_under(self, prefix: str) -> Iterator[str]:
        for page in _pages(prefix, Delimiter="/", MaxKeys=_PAGE_SIZE):
            yield from (entry["Key"] for entry in page.get("Contents", []))
            yield from (entry["Prefix"] for entry in page.get("CommonPrefixes", []))

    def _stated(self, info: ObjectInfo) -> Stated:
        etag = str(info.version)
        is_in_parts = "-" in etag
        if info.crc32c is not None or not is_in_parts:
            return Stated(info.crc32c, etag)

        def first_part_bytes(client: Any) -> int:
            # SeaweedFS answers a HEAD request for a part with the size of the whole object.
            answer = _get_version(client, info, PartNumber=1)
            answer["Body"].close()
            return answer["ContentLength"]

        with suppress(BucketError):  # A server need not serve parts. Any other failure recurs when the object is read.
            return Stated(None, etag, request("read", info.uri, first_part_bytes))
        return Stated()

    def _get_range(self, info: ObjectInfo, start: int, stop: int) -> bytes:
        def download(client: Any) -> bytes:
            data = _get_version(client, info, Range=f"bytes={start}-{stop - 1}")["Body"].read()
            if len(data) != stop - start:
                raise ConnectionError("the answer was not the range that was asked for")
            return data

        return request("read", info.uri, download)

    def _delete_object(self, name: str) -> None:
        uri = f"{self.root}/{name}"  # A folder's marker keeps its final slash.
        request("delete", uri, lambda client: client.delete_object(**_address(uri)))


# Requests


def _head(client: Any, uri: str) -> dict[str, Any] | None:
    from botocore.exceptions import ClientError

    try:
        return client.head_object(**_address(uri), ChecksumMode="ENABLED")
    except ClientError as error:
        if status_of(error) == 404:
            return None
        if status_of(error) in (400, 403):
            # The answer to a HEAD request has no body, so only a GET can tell the reason.
            client.get_object(**_address(uri))["Body"].close()
        raise


def _get_version(client: Any, info: ObjectInfo, **options: Any) -> dict[str, Any]:
    """Starts to download part of the object. Raises `ObjectGone` if it is no longer this version."""
    from botocore.exceptions import ClientError

    try:
        answer = client.get_object(**_address(info.uri), IfMatch=f'"{info.version}"', **options)
    except ClientError as error:
        if status_of(error) in (404, 412):
            raise gone(info.uri) from None
        raise
    if _etag(answer) != info.version:  # The server has ignored If-Match.
        answer["Body"].close()
        raise gone(info.uri)
    return answer


def _put(uri: str, data: bytes | Path) -> bool:
    """Creates the object unless it exists. The server checks the content's MD5 before the object appears."""
    from botocore.exceptions import ClientError

    crc32c = 0
    md5 = hashlib.md5(usedforsecurity=False)
    for chunk in file_chunks(data) if isinstance(data, Path) else [data]:
        crc32c = google_crc32c.extend(crc32c, chunk)
        md5.update(chunk)
    writer = uuid.uuid4().hex
    options = {
        "IfNoneMatch": "*",
        "ContentMD5": base64.b64encode(md5.digest()).decode(),
        "Metadata": {WRITER_FIELD: writer, _CHECKSUM_FIELD: base64.b64encode(crc32c.to_bytes(4)).decode()},
    }

    may_exist = False

    def upload(client: Any) -> bool:
        nonlocal may_exist
        # The last try may have been refused, or its answer lost. In that case the existing object is our own.
        existing = _head(client, uri) if may_exist else None
        if existing:
            return _metadata(existing).get(WRITER_FIELD) == writer
        may_exist = True
        try:
            with data.open("rb") if isinstance(data, Path) else io.BytesIO(data) as body:
                client.put_object(**_address(uri), Body=body, **options)
            return True
        except ClientError as error:
            if status_of(error) == 501:
                raise _no_create_only_writes(uri) from None
            if status_of(error) == 412:
                raise ConnectionError("the server says that the name is taken, and has no such object") from None
            raise

    return request("write", uri, upload)


def _pages(prefix: str, **options: Any) -> Iterator[dict[str, Any]]:
    """Yields the pages of the listing of a URI prefix. Each page is retried alone."""
    bucket, key = bucket_and_key(prefix)
    while True:
        page = request("list", prefix, lambda client: client.list_objects_v2(Bucket=bucket, Prefix=key, **options))
        yield page
        if not page.get("IsTruncated"):
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def _address(uri: str) -> dict[str, str]:
    bucket, key = bucket_and_key(uri)
    return {"Bucket": bucket, "Key": key}


def _no_create_only_writes(uri: str) -> BucketError:
    return BucketError(
        f"Cannot write {uri}: its server does not honour If-None-Match, so one run could overwrite another's results. "
        "Upgrade the server, or put the store elsewhere. Slides and sheets can still be read from it."
    )


# Answers


def _describe(uri: str, size: int, entry: dict[str, Any]) -> ObjectInfo:
    etag = _etag(entry)
    etag_as_number = int(digest(etag)[:13], 16)  # Any JSON tool keeps a number of this length exact.
    return ObjectInfo(
        uri=uri,
        size=size,
        modified=entry["LastModified"].timestamp(),
        stamp=(size, etag_as_number),
        version=etag,
        data=_small_objects.get((uri, etag)),
    )


def _etag(entry: dict[str, Any]) -> str:
    return entry.get("ETag", "").strip('"')


def _metadata(answer: dict[str, Any]) -> dict[str, str]:
    """Returns the object's metadata with its names in lower case. Some servers and proxies capitalise them."""
    return {name.lower(): value for name, value in answer.get("Metadata", {}).items()}


def _stated_crc32c(answer: dict[str, Any]) -> int | None:
    """Returns the CRC32C of the whole object, if cdnet or the uploader had one stored."""
    servers_own = answer.get("ChecksumCRC32C", "")
    # An upload in parts may have only a checksum of its parts' checksums, which ends in their number.
    is_of_parts = "-" in servers_own or answer.get("ChecksumType") == "COMPOSITE"
    text = servers_own if servers_own and not is_of_parts else _metadata(answer).get(_CHECKSUM_FIELD)
    return int.from_bytes(base64.b64decode(text)) if text else None
