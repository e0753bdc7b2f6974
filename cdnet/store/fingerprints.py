"""The checksums of input files, remembered in the store so that an unchanged slide is read only once."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from cdnet.errors import Corrupt, Unwritable
from cdnet.store.backends import is_bucket, storage_at
from cdnet.store.keys import digest
from cdnet.store.records import Record
from cdnet.store.storage import ObjectInfo, Storage

_WORTH_REMEMBERING_BYTES = 1 << 20
_CLOCK_TICK_NS = 2 * 10**9


class Fingerprint(Record):
    FORMAT = "fingerprint"
    crc32c: int


class Fingerprints:
    """Gives files' sizes and CRC32Cs. A file is read only if its back end states no checksum and the store has none."""

    def __init__(
        self, store: Storage, files: Iterable[ObjectInfo], remember: bool = True, only_same_size: bool = False
    ) -> None:
        """Looks all the files up in the store at once.

        With `only_same_size`, a file is read only if another has its size. The others get no checksum.
        """
        self._store = store
        self._remember = remember
        unstated = [info for info in files if info.crc32c is None]
        self._remembered = store.contents(store.listing(*map(_record_name, unstated)))
        sizes = Counter(info.size for info in unstated)
        self._skipped_sizes = {size for size, count in sizes.items() if only_same_size and count == 1}

    def of(self, info: ObjectInfo) -> tuple[int, int | None]:
        if info.crc32c is not None or info.size in self._skipped_sizes:
            return info.size, info.crc32c
        return info.size, self._checksum(info)

    def _checksum(self, info: ObjectInfo) -> int:
        name = _record_name(info)
        data = self._remembered.get(name, b"")
        if data.isdigit():  # 0.2.0 wrote the bare number.
            return int(data)
        if data:
            with suppress(Corrupt):
                return Fingerprint.parse(data, name).crc32c
        remembers = self._remember and may_be_remembered([info])
        checksum = storage_at(info.uri).checksum(info)
        if remembers:
            with suppress(Unwritable):
                Fingerprint(crc32c=checksum).keep(self._store, name)
        return checksum


def may_be_remembered(files: Sequence[ObjectInfo]) -> bool:
    """Whether what these files hold is worth storing under their stamps, and safe to. Ask before reading them."""
    # A file that has only just changed could change again within the same tick, and keep its times.
    is_settled = all(time.time_ns() - info.changed_ns > _CLOCK_TICK_NS for info in files)
    size = sum(info.size for info in files)
    return is_settled and (size >= _WORTH_REMEMBERING_BYTES or any(is_bucket(info.uri) for info in files))


def _record_name(info: ObjectInfo) -> str:
    # A remote object's version need only differ from the other versions of that object.
    place = [info.uri] if is_bucket(info.uri) else []
    return f"fingerprints/{digest(info.version, *info.stamp, *place)}"
