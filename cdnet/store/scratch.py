"""This process's folder under $TMPDIR, for copies of objects and for outputs on their way to a bucket."""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from cdnet.errors import Refusal

_PREFIX = "cdnet-scratch-"
_lock = threading.Lock()


def scratch_folder() -> Path:
    with _lock:
        return _claim()


def require_room(size: int, what: str, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise Refusal(
            f"A local copy of {what} takes {size / 1e9:,.1f} GB, and {folder.parent} has {free / 1e9:,.1f} GB free. "
            "Set TMPDIR to a folder on a larger disk."
        )


@cache
def _claim() -> Path:
    """The folder is locked while its process lives, so the next process can tell what a killed one left."""
    _sweep()
    draft = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
    fcntl.flock(os.open(draft, os.O_RDONLY), fcntl.LOCK_EX)
    folder = draft.rename(draft.with_name(draft.name[1:]))
    atexit.register(_release, folder, os.getpid())
    return folder


def _release(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        _sweep()


def _sweep() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(handle)
