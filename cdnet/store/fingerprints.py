"""The content of an input file, as a bucket would report it: its size and CRC32C."""

import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cdnet.errors import Corrupt, Unwritable
from cdnet.store.keys import digest, file_crc32c
from cdnet.store.records import Record
from cdnet.store.storage import Storage

_WORTH_REMEMBERING_BYTES = 1 << 20
_CLOCK_TICK_NS = 2 * 10**9


class Fingerprint(Record):
    FORMAT = "fingerprint"
    crc32c: int


class Fingerprints:
    """Reads a file only if the store does not remember it by inode, size and times. Asks about all `paths` at once."""

    def __init__(
        self, storage: Storage, paths: Iterable[Path], remember: bool = True, only_twins: bool = False
    ) -> None:
        """With `only_twins`, a file is read only if another has its size. The others get no checksum."""
        self._objects, self._remember, stats = storage, remember, []
        for path in paths:
            with suppress(OSError):  # `of` raises it
                stats.append(path.stat())
        self._known = storage.contents(storage.listing(*map(_name, stats)))
        self._spared = {size for size, n in Counter(stat.st_size for stat in stats).items() if only_twins and n == 1}

    def of(self, path: Path) -> tuple[int, int | None]:
        stat = path.stat()
        if stat.st_size in self._spared:
            return stat.st_size, None
        if known := self._known.get(_name(stat)):
            with suppress(Corrupt):  # 0.2.0 wrote the bare number
                return stat.st_size, int(known) if known.isdigit() else Fingerprint.parse(known, _name(stat)).crc32c
        settled = time.time_ns() - stat.st_ctime_ns > _CLOCK_TICK_NS  # else a further write might leave the times alone
        checksum = file_crc32c(path)
        if self._remember and settled and stat.st_size >= _WORTH_REMEMBERING_BYTES:
            with suppress(Unwritable):
                Fingerprint(crc32c=checksum).keep(self._objects, _name(stat))
        return stat.st_size, checksum


def _name(stat: os.stat_result) -> str:
    # The change time cannot be set back, so it also catches a file rewritten with its old modification time.
    return f"fingerprints/{digest(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)}"
