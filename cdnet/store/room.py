"""Saying which disk is full, since the error of a write names none."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from cdnet.errors import Refusal, Unwritable

_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
_SHARED_MEMORY = re.compile(r"shared memory|</torch_")
"""In torch's errors, when it is /dev/shm that is full."""


@contextmanager
def writing(place: object, advice: str = "Free some space") -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        # By its text, because safetensors and HDF5 raise errors of their own.
        cause = next((words for words in _FULL if words in str(error)), None)
        if cause and not _SHARED_MEMORY.search(str(error)):
            raise Unwritable(f"Cannot write to {place}: {cause}. {advice}, and run again to resume.") from error
        raise
