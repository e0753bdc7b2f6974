"""Reading a slide's file in whichever layout it has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import h5py
import numpy as np

from cdnet.cohort.splits import Case
from cdnet.errors import Refusal
from cdnet.exchange import clam, hdf5, stamp, trident
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import UNNAMED, PatchGrid, SlideFeatures, Tables
from cdnet.mil.bags import MAX_INSTANCES

MAX_WIDTH = 65_536
_VALUES_PER_READ = 1 << 23


class FileLayout(Protocol):
    """One tool's layout of feature files. Each is a module of this package."""

    FEATURES: str
    """The name of the HDF5 dataset that holds the features."""

    def recognises(self, file: h5py.File) -> bool: ...

    def origin(self, file: h5py.File) -> Origin: ...

    def slide_mpp(self, file: h5py.File) -> float | None:
        """Returns µm per level-0 pixel, if the layout states it."""

    def patch_grid(self, file: h5py.File, mpp: float | None, patch_um: float | None) -> PatchGrid:
        """Returns where the patches lie. `patch_um` is for a file whose coordinates depend on an unstated size."""

    def write(self, folder: Path, slide: SlideFeatures) -> None: ...

    def tables(self, cases: Sequence[Case]) -> Tables:
        """Returns the label files that the tool trains from. `cases` are in order of patient."""


# CLAM's files are TRIDENT's without the attributes, so it is tried last.
LAYOUTS: dict[str, FileLayout] = {"stamp": stamp, "trident": trident, "clam": clam}


def origin(path: Path) -> Origin | None:
    """Returns the origin of the file's features, or None if it has none, as in a file of coordinates."""
    if _is_tensor(path):
        return Origin()
    with hdf5.opened(path) as file:
        layout = _layout(file)
        if not layout:
            return None
        found = layout.origin(file)
        if "cdnet_version" not in file.attrs:
            return found
        # An export says 20× whatever its encoder saw, and must name an encoder even if it knows none.
        name = None if found.encoder == UNNAMED else found.encoder
        found = replace(found, encoder=name, maker=hdf5.text(file, "cdnet_encoder"), mpp=None)
        return found.on_slide_of(hdf5.number(file, "cdnet_mpp"))


def pieces(path: Path) -> Iterator[np.ndarray]:
    """Yields the file's features in bounded float32 (n, F) pieces."""
    if _is_tensor(path):
        yield from _in_pieces(clam.read_tensor(path), path)
        return
    with hdf5.opened(path) as file:
        if layout := _layout(file):
            yield from _in_pieces(hdf5.numbers(file, layout.FEATURES), path)


def patch_grid(path: Path, sheet_mpp: float | None, fallback_mpp: float | None, patch_um: float | None) -> PatchGrid:
    """Returns where the patches lie. The scale is an export's, else the sheet's, the layout's or the fallback."""
    if _is_tensor(path):
        return PatchGrid(mpp=sheet_mpp or fallback_mpp)
    with hdf5.opened(path) as file:
        layout = _layout(file)
        if not layout:
            return PatchGrid()
        mpp = hdf5.number(file, "cdnet_mpp") or sheet_mpp or layout.slide_mpp(file) or fallback_mpp
        return layout.patch_grid(file, mpp, patch_um)


def _is_tensor(path: Path) -> bool:
    return path.suffix.lower() == ".pt"


def _layout(file: h5py.File) -> FileLayout | None:
    return next((layout for layout in LAYOUTS.values() if layout.recognises(file)), None)


def _in_pieces(values: "h5py.Dataset | np.ndarray", path: Path) -> Iterator[np.ndarray]:
    """Yields the rows in pieces. A single vector, which slide encoders write, counts as one row."""
    if values.ndim not in (1, 2):
        raise Refusal(f"The features in {path} are not a table of numbers with a row for each patch.")
    if not values.size:
        return
    rows = len(values) if values.ndim == 2 else 1
    width = values.shape[-1]
    if rows > MAX_INSTANCES or width > MAX_WIDTH:
        raise Refusal(f"{path} has {rows:,} × {width:,} features; the limit is {MAX_INSTANCES:,} × {MAX_WIDTH:,}.")
    table = values if values.ndim == 2 else values[()][None]
    step = _VALUES_PER_READ // width
    for start in range(0, rows, step):
        yield table[start : start + step].astype(np.float32, copy=False)
