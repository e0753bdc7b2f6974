"""What the layouts' HDF5 files have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from cdnet.errors import Refusal, check_version
from cdnet.exchange.slide import SlideFeatures

VERSION = 1
"""Of the `cdnet_` attributes, which keep what a layout has no place for."""


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            check_version(path, int(file.attrs.get("cdnet_version", 0)), VERSION)
            yield file
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise Refusal(f"Cannot read features from {path}: {error}. Mend or remove the file.") from None


@contextmanager
def created(path: Path, slide: SlideFeatures) -> Iterator[h5py.File]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "x", locking=False) as file:
        ours = {"version": VERSION, "mpp": slide.places.mpp, "encoder": slide.maker}
        file.attrs.update({f"cdnet_{name}": value for name, value in ours.items() if value})
        yield file


def text(holder: h5py.HLObject, name: str) -> str | None:
    value = holder.attrs.get(name)
    return None if value is None else value.decode() if isinstance(value, bytes) else str(value)


def number(holder: h5py.HLObject, name: str) -> float | None:
    """Of a pair, the first."""
    return float(np.ravel(holder.attrs[name])[0]) if name in holder.attrs else None


def corners(file: h5py.File) -> np.ndarray | None:
    return file["coords"][()] if "coords" in file else None
