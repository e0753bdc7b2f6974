"""Reading a slide's file in whichever layout it has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import h5py
import numpy as np

from cdnet.cohort.splits import Case
from cdnet.exchange import arrays, clam, dsmil, hdf5, shapes, slide2vec, stamp, trident
from cdnet.exchange.files import CSV, HDF5, has_suffix
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import UNNAMED, PatchGrid, SlideFeatures, Tables


class FileLayout(Protocol):
    """One tool's layout of HDF5 files. Each is a module of this package."""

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
    if has_suffix(path, HDF5):
        return _hdf5_origin(path)
    if has_suffix(path, CSV):
        return Origin() if dsmil.recognises(path) else None
    if path.name.endswith(slide2vec.COORDINATES):
        return None
    return slide2vec.origin(path) if slide2vec.recognises(path) else Origin(level0_px=clam.patch_size(path))


def pieces(path: Path) -> Iterator[np.ndarray]:
    """Yields the file's features in bounded float32 (n, F) pieces."""
    if has_suffix(path, HDF5):
        with hdf5.opened(path) as file:
            if layout := _layout(file):
                yield from shapes.feature_pieces(hdf5.numbers(file, layout.FEATURES), path)
    elif has_suffix(path, CSV):
        yield from dsmil.pieces(path)
    else:
        yield from shapes.feature_pieces(arrays.features(path), path)


def refers_to_other_files(path: Path) -> bool:
    """Whether an HDF5 file's features lie in other files, as those of a virtual dataset or an external link do."""
    with hdf5.opened(path) as file:
        layout = _layout(file)
        if not layout:
            return False
        values = file[layout.FEATURES]
        return bool(values.is_virtual or values.external or values.file.filename != file.filename)


def patch_grid(path: Path, known_mpp: float | None, fallback_mpp: float | None, patch_um: float | None) -> PatchGrid:
    """Returns where the patches lie. The scale is an export's, else the known one, the layout's or the fallback."""
    if not has_suffix(path, HDF5):
        grid = _array_grid(path)
        return replace(grid, mpp=known_mpp or grid.mpp or fallback_mpp)
    with hdf5.opened(path) as file:
        layout = _layout(file)
        if not layout:
            return PatchGrid()
        mpp = hdf5.number(file, "cdnet_mpp") or known_mpp or layout.slide_mpp(file) or fallback_mpp
        grid = layout.patch_grid(file, mpp, patch_um)
        if "cdnet_overlap" in file.attrs:
            grid = replace(grid, overlap=hdf5.number(file, "cdnet_overlap"))
        return grid


def _array_grid(path: Path) -> PatchGrid:
    if has_suffix(path, CSV):
        return PatchGrid()
    if slide2vec.recognises(path):
        return slide2vec.patch_grid(path)
    coords = arrays.coords(path)
    xy = clam.corners(path) if coords is None else shapes.corners(coords, path)
    return PatchGrid(xy, clam.patch_size(path))


def _hdf5_origin(path: Path) -> Origin | None:
    with hdf5.opened(path) as file:
        layout = _layout(file)
        if not layout:
            return None
        found = layout.origin(file)
        if "cdnet_version" not in file.attrs:
            return found
        # A layout may require an encoder and a magnification that were not known, so an export also says what was.
        maker = hdf5.text(file, "cdnet_encoder")
        slide_mpp = hdf5.number(file, "cdnet_mpp")
        patch_um = hdf5.number(file, "cdnet_patch_um") or found.patch_um
        if maker and slide_mpp and found.level0_px:  # cdnet cuts patches at the true scale, and not a nominal one.
            patch_um = patch_um or found.level0_px * slide_mpp
        name = None if found.encoder == UNNAMED else found.encoder
        mpp = hdf5.number(file, "cdnet_patch_mpp")
        return Origin(name, maker, patch_um, mpp, found.level0_px).on_slide_of(slide_mpp)


def _layout(file: h5py.File) -> FileLayout | None:
    return next((layout for layout in LAYOUTS.values() if layout.recognises(file)), None)
