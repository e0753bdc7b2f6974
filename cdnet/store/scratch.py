"""Folders that do not outlive their process for long, even if it is killed."""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

from cdnet.errors import Unwritable
from cdnet.store.room import writing

_PREFIX, _DRAFT = "cdnet-scratch-", ".cdnet-draft-"
_lock = threading.Lock()


def scratch_folder() -> Path:
    """This process's folder under $TMPDIR, for copies of objects and for outputs on their way to a bucket."""
    with _lock:
        return _claim()


def filling_scratch() -> AbstractContextManager[None]:
    return writing(tempfile.gettempdir(), "Free some space or set TMPDIR to a folder on a larger disk")


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder in which to write what is then moved into `parent`. The next one removes a killed process's."""
    with writing(parent):
        folder, lock = _locked_folder(parent, _DRAFT)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


def require_room(size: int, what: str, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise Unwritable(
            f"A local copy of {what} takes {size / 1e9:,.1f} GB, and {folder.parent} has {free / 1e9:,.1f} GB free. "
            "Set TMPDIR to a folder on a larger disk."
        )


@cache
def _claim() -> Path:
    with filling_scratch():
        folder, _ = _locked_folder(Path(tempfile.gettempdir()), _PREFIX)
    atexit.register(_release, folder, os.getpid())
    return folder


def _locked_folder(parent: Path, prefix: str) -> tuple[Path, int]:
    """The folder is locked while its process lives, so the next process can tell what a killed one left."""
    _sweep(parent, prefix)
    draft = Path(tempfile.mkdtemp(prefix=f".{prefix}", dir=parent))
    lock = os.open(draft, os.O_RDONLY)
    with suppress(OSError):  # NFS cannot lock a folder, and there `_sweep` removes none
        fcntl.flock(lock, fcntl.LOCK_EX)
    return draft.rename(draft.with_name(draft.name[1:])), lock


def _release(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        _sweep(folder.parent, _PREFIX)


def _sweep(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(handle)
