"""An object's bytes, as a file or a range at a time. All of them are checked."""

import gzip
import shutil
import threading
import uuid
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from cdnet.parallel import REQUESTS, map_concurrently
from cdnet.store.bucket import Blob, with_checksums
from cdnet.store.keys import file_crc32c
from cdnet.store.scratch import filling_scratch
from cdnet.store.service import handle, request

_SLICE_BYTES = 8 << 20
_slices = threading.Semaphore(REQUESTS)


def read_range(blob: Blob, start: int, stop: int) -> bytes:
    """The service has no checksum for a range, so it is read until two readings agree."""
    seen: list[bytes] = []

    def twice(client: Any) -> bytes:
        for _ in range(2):
            if (data := _unchecked(client, blob, start, stop)) in seen:
                return data
            seen.append(data)
        raise ConnectionError("its bytes differ from one reading to the next")

    return request("read", blob.uri, twice)


def download(blob: Blob, path: Path, cancelled: threading.Event | None = None) -> None:
    """The file appears whole and checked, or not at all. Its slices are fetched side by side."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, [blob] = path.with_name(f".{uuid.uuid4().hex}"), with_checksums([blob])

    def fetch_slice(start: int) -> None:
        with _slices:
            if cancelled and cancelled.is_set():
                raise CancelledError
            stop = min(start + _SLICE_BYTES, blob.size)
            write_at(draft, start, request("read", blob.uri, lambda client: _unchecked(client, blob, start, stop)))

    def fetch() -> None:
        draft.touch()
        map_concurrently(fetch_slice, range(0, blob.size, _SLICE_BYTES))
        if file_crc32c(draft) != blob.crc32c:
            raise ConnectionError("its bytes do not match their checksum")

    try:
        request("read", blob.uri, lambda _client: fetch())
        if blob.gzipped:  # as `gcloud storage cp --gzip-local` leaves a sheet
            with gzip.open(draft) as packed:
                draft.unlink()
                with draft.open("wb") as plain:
                    shutil.copyfileobj(packed, plain)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_at(path: Path | str, start: int, data: bytes) -> None:
    with filling_scratch(), Path(path).open("r+b") as file:
        file.seek(start)
        file.write(data)


def _unchecked(client: Any, blob: Blob, start: int, stop: int) -> bytes:
    data = handle(client, blob.uri, blob.generation).download_as_bytes(
        start=start, end=stop - 1, raw_download=True, single_shot_download=True, checksum=None, retry=None
    )
    if len(data) != stop - start:
        raise ConnectionError("the answer was cut short")
    return data
