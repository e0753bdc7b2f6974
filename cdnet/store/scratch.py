"""Temporary folders that do not outlive their process for long, even if it is killed."""

import atexit
import fcntl
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

from cdnet.errors import Refusal, Unwritable
from cdnet.store.full_disk import naming_full_disk

SCRATCH_VARIABLE = "CDNET_SCRATCH_GB"
"""A pod is told its --scratch-gb here, since it sees all of its node's disk as free."""
_HEADROOM = 1.2
_SCRATCH_PREFIX = "cdnet-scratch-"
_DRAFT_PREFIX = ".cdnet-draft-"
_creating = threading.Lock()


def scratch_folder() -> Path:
    """Returns this process's folder under $TMPDIR, for copies of objects and for outputs on their way to a bucket."""
    with _creating:
        return _create_scratch_folder()


def filling_scratch() -> AbstractContextManager[None]:
    """Wraps writes under $TMPDIR, so that the error of a full disk names it."""
    return naming_full_disk(tempfile.gettempdir(), "Free some space or set TMPDIR to a folder on a larger disk")


def write_at(path: Path, start: int, data: bytes) -> None:
    """Fills in part of a file in the scratch folder. Threads may write different parts at once."""
    with filling_scratch(), path.open("r+b") as file:
        file.seek(start)
        file.write(data)


def scratch_limit() -> float:
    """Returns how many bytes a task may keep under $TMPDIR."""
    text = os.environ.get(SCRATCH_VARIABLE) or "inf"
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise Refusal(f"{SCRATCH_VARIABLE} must be a number of GB above 0, not {text!r}.")


def require_within_scratch_limit(size: float, what: str) -> None:
    limit = scratch_limit()
    if size > limit:
        raise Unwritable(
            f"{what} needs {size / 1e9:,.1f} GB of a task's local disk, and the limit is {limit / 1e9:g} GB, beyond "
            f"which Kubernetes evicts a pod. Raise --scratch-gb to {math.ceil(_HEADROOM * size / 1e9)} or more. "
            f"Outside a pipeline, the limit is {SCRATCH_VARIABLE}."
        )


def require_scratch_space(size: int, what: str) -> None:
    require_within_scratch_limit(size, f"A local copy of {what}")
    folder = scratch_folder()
    free = shutil.disk_usage(folder).free
    if size > free:
        raise Unwritable(
            f"A local copy of {what} takes {size / 1e9:,.1f} GB, and {folder.parent} has {free / 1e9:,.1f} GB free. "
            "Set TMPDIR to a folder on a larger disk."
        )


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Gives a hidden folder in which to write files that are then moved into `parent`."""
    with naming_full_disk(parent):
        folder, lock = _create_locked_folder(parent, _DRAFT_PREFIX)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Holds a folder's lock. Without `wait`, raises `OSError` if another thread or process has it."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(handle)


@cache
def _create_scratch_folder() -> Path:
    with filling_scratch():
        folder, _ = _create_locked_folder(Path(tempfile.gettempdir()), _SCRATCH_PREFIX)
    atexit.register(_remove_at_exit, folder, os.getpid())
    return folder


def _create_locked_folder(parent: Path, prefix: str) -> tuple[Path, int]:
    """Returns a new folder and its lock's descriptor. A folder without a lock was left by a killed process."""
    _remove_abandoned(parent, prefix)
    # The folder gets its real name only once it is locked, or another process could take it for abandoned.
    draft = Path(tempfile.mkdtemp(prefix=f".{prefix}", dir=parent))
    lock = os.open(draft, os.O_RDONLY)
    with suppress(OSError):  # NFS cannot lock a folder, and there `_remove_abandoned` removes none.
        fcntl.flock(lock, fcntl.LOCK_EX)
    return draft.rename(draft.with_name(draft.name[1:])), lock


def _remove_at_exit(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits this handler.
        shutil.rmtree(folder, ignore_errors=True)
        _remove_abandoned(folder.parent, _SCRATCH_PREFIX)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError), locked(folder, wait=False):
            shutil.rmtree(folder)
