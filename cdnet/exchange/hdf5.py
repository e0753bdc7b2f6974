"""Opening, creating and checking the HDF5 files of every layout."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from cdnet.errors import Refusal, check_version
from cdnet.exchange import shapes
from cdnet.exchange.slide import SlideFeatures, stated_number

VERSION = 2
"""The version of the `cdnet_` attributes, which record what a layout has no field for.

Version 2 adds the patches' size, scale and overlap.
"""


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    """Opens a file to read. On a damaged file, h5py may raise any of these errors at any access."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            check_version(path, int(file.attrs.get("cdnet_version", 0)), VERSION)
            yield file
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, ArithmeticError) as error:
        raise Refusal(f"Cannot read features from {path}: {error}. Replace or remove the file.") from error


@contextmanager
def created(path: Path, slide: SlideFeatures) -> Iterator[h5py.File]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "x", locking=False) as file:
        ours = {
            "version": VERSION,
            "mpp": slide.places.mpp,
            "encoder": slide.origin.maker,
            "patch_um": slide.origin.patch_um,
            "patch_mpp": slide.origin.mpp,
            "overlap": slide.places.overlap,
        }
        file.attrs.update({f"cdnet_{name}": value for name, value in ours.items() if value is not None})
        yield file


def text(holder: h5py.HLObject, name: str) -> str | None:
    value = holder.attrs.get(name)
    if value is None:
        return None
    return value.decode() if isinstance(value, bytes) else str(value)


def number(holder: h5py.HLObject, name: str) -> float | None:
    """Returns an attribute that holds a size, a scale or a level. If it holds a pair, returns the first."""
    if name not in holder.attrs:
        return None
    return stated_number(name, np.ravel(holder.attrs[name])[0])


def corners(file: h5py.File) -> np.ndarray | None:
    return shapes.corners(numbers(file, "coords"), Path(file.filename)) if "coords" in file else None


def contents(path: Path) -> list[str]:
    with opened(path) as file:
        return list(map(str, file))


def numbers(file: h5py.File, name: str) -> h5py.Dataset:
    """Returns a dataset, if it was completely written. HDF5 silently reads what a killed writer left out as zeros."""
    values = file[name]
    if not isinstance(values, h5py.Dataset) or values.dtype.kind not in "fiu" or values.shape is None:
        raise ValueError(f"its {name} are not a table of numbers")
    if values.chunks:
        chunks = math.prod(-(-side // chunk) for side, chunk in zip(values.shape, values.chunks, strict=True))
        is_whole = values.id.get_num_chunks() >= chunks
    else:
        is_whole = values.id.get_storage_size() >= values.nbytes
    if not (is_whole or values.is_virtual):
        raise ValueError(f"its {name} were not written to their end")
    return values
