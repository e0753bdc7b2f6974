"""Saying which disk is full, since the error of a write names none."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from cdnet.errors import Refusal, Unwritable

_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


@contextmanager
def writing(place: object, advice: str = "Free some space") -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        # By its text, because safetensors and HDF5 raise errors of their own.
        if cause := next((words for words in _FULL if words in str(error)), None):
            raise Unwritable(f"Cannot write to {place}: {cause}. {advice}, and run again to resume.") from error
        raise
