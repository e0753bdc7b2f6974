"""The content of an input file, as a bucket would report it: its size and CRC32C."""

import time
from pathlib import Path

from cdnet.store.bucket import file_crc32c
from cdnet.store.keys import digest
from cdnet.store.objects import Objects

_WORTH_REMEMBERING_BYTES = 1 << 20
_CLOCK_TICK_NS = 2 * 10**9


def fingerprint(path: Path, objects: Objects, remember: bool = True) -> tuple[int, int]:
    """Reads the file only if the store does not remember it by inode, size and times."""
    stat = path.stat()
    # The change time cannot be set back, so it also catches a file rewritten with its old modification time.
    name = f"fingerprints/{digest(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)}"
    if known := objects.read(name):
        return stat.st_size, int(known)
    settled = time.time_ns() - stat.st_ctime_ns > _CLOCK_TICK_NS  # else a further write might leave the times alone
    checksum = file_crc32c(path)
    if remember and settled and stat.st_size >= _WORTH_REMEMBERING_BYTES:
        objects.create(name, str(checksum).encode())
    return stat.st_size, checksum
