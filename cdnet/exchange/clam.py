"""CLAM: `h5_files/SLIDE.h5`, the bare features again in `pt_files/SLIDE.pt`, and patch sizes in `patches/SLIDE.h5`."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from cdnet.cohort.splits import Case
from cdnet.exchange import hdf5
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import PatchGrid, SlideFeatures, Tables

FEATURES = "features"


def recognises(file: h5py.File) -> bool:
    return FEATURES in file


def origin(file: h5py.File) -> Origin:
    return Origin(level0_px=stated_size(file))


def slide_mpp(file: h5py.File) -> float | None:
    return None


def patch_grid(file: h5py.File, mpp: float | None, patch_um: float | None) -> PatchGrid:
    return PatchGrid(hdf5.corners(file), stated_size(file), mpp)


def stated_size(file: h5py.File) -> int | None:
    """Returns a patch's side in level-0 pixels. CLAM states it in the `patches` folder, and some forks in the file."""
    # Without a level, a `patch_size` beside the features may be in pixels of any scale.
    is_stated = "coords" in file and {"patch_level", "patch_size_level0"} & set(file["coords"].attrs)
    return _size_on_coords(file) if is_stated else patch_size(Path(file.filename))


def patch_size(features: Path) -> int | None:
    """Returns the side that the slide's file in the `patches` folder states, if there is one."""
    patches = _patches_file(features)
    if not patches:
        return None
    with hdf5.opened(patches) as file:
        return _size_on_coords(file)


def corners(features: Path) -> np.ndarray | None:
    """Returns the corners for a file in `pt_files`, which has the same rows as the slide's file in `patches`."""
    patches = _patches_file(features)
    if not patches:
        return None
    with hdf5.opened(patches) as file:
        return hdf5.corners(file)


def _patches_file(features: Path) -> Path | None:
    patches = features.parent.parent / "patches" / f"{features.stem}.h5"
    return patches if patches.is_file() else None


def _size_on_coords(file: h5py.File) -> int | None:
    if "coords" not in file:
        return None
    coords = file["coords"]
    if size := hdf5.number(coords, "patch_size_level0"):
        return round(size)
    side = hdf5.number(coords, "patch_size")
    level = hdf5.number(coords, "patch_level")
    downsample = hdf5.number(coords, "downsample")
    # Writers disagree on whether `patch_size` is that before or after their `custom_downsample`.
    is_resized = hdf5.number(coords, "custom_downsample") not in (None, 1)
    if not side or (level and not downsample) or is_resized:
        return None
    return round(side * (downsample or 1))


def write(folder: Path, slide: SlideFeatures) -> None:
    import torch

    size = slide.places.size
    xy = None if slide.places.xy is None else np.round(slide.places.xy).astype(np.int32)
    with hdf5.created(folder / "h5_files" / f"{slide.slide_id}.h5", slide) as file:
        file[FEATURES] = slide.features
        if xy is not None:
            file["coords"] = xy
    if xy is not None and size:
        with hdf5.created(folder / "patches" / f"{slide.slide_id}.h5", slide) as file:
            file["coords"] = xy
            file["coords"].attrs.update(patch_size=size, patch_level=0, downsample=(1.0, 1.0), name=slide.slide_id)
    (folder / "pt_files").mkdir(exist_ok=True)
    with (folder / "pt_files" / f"{slide.slide_id}.pt").open("xb") as out:
        torch.save(torch.from_numpy(slide.features), out)


def tables(cases: Sequence[Case]) -> Tables:
    return {
        "dataset.csv": {
            "case_id": [case.patient for case in cases],
            "slide_id": [case.slide_id for case in cases],
            "label": [case.label for case in cases],
        }
    }
