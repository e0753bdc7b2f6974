"""Naming the disk that is full, since the error of a write does not."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from cdnet.errors import Refusal, Unwritable

_CAUSES = {code: os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)}
_SHARED_MEMORY = re.compile(r"shared memory|</torch_")
"""Matches torch's errors when it is /dev/shm that is full, which is not the disk being written."""


@contextmanager
def naming_full_disk(place: object, advice: str = "Free some space") -> Iterator[None]:
    """Turns the error of a full disk into a refusal that names `place`. Other errors pass unchanged."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        cause = _cause(error)
        if cause:
            raise Unwritable(f"Cannot write to {place}: {cause}. {advice}, and run again to resume.") from error
        raise


def _cause(error: Exception) -> str | None:
    if isinstance(error, OSError) and error.errno:
        return _CAUSES.get(error.errno)
    # safetensors, and HDF5 as it closes a file, raise errors that have no errno and only quote the system's message.
    text = str(error)
    if _SHARED_MEMORY.search(text):
        return None
    return next((cause for cause in _CAUSES.values() if cause in text), None)
