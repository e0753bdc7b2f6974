"""CLAM: `h5_files/SLIDE.h5`, the bare features again in `pt_files/SLIDE.pt`, and patch sizes in `patches/SLIDE.h5`."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from cdnet.cohort.splits import Case
from cdnet.errors import Refusal
from cdnet.exchange import hdf5
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import PatchGrid, SlideFeatures, Tables

FEATURES = "features"


def recognises(file: h5py.File) -> bool:
    return FEATURES in file


def origin(file: h5py.File) -> Origin:
    return Origin(level0_px=patch_size(Path(file.filename)))


def slide_mpp(file: h5py.File) -> float | None:
    return None


def patch_grid(file: h5py.File, mpp: float | None, patch_um: float | None) -> PatchGrid:
    return PatchGrid(hdf5.corners(file), patch_size(Path(file.filename)), mpp)


def patch_size(features: Path) -> int | None:
    """Returns a patch's side in level-0 pixels, which only the slide's file in the `patches` folder states."""
    patches = features.parent.parent / "patches" / f"{features.stem}.h5"
    if not patches.is_file():
        return None
    with hdf5.opened(patches) as index:
        coords = index["coords"]
        side = hdf5.number(coords, "patch_size")
        level = hdf5.number(coords, "patch_level")
        downsample = hdf5.number(coords, "downsample")
    if not side or (level and not downsample):
        return None
    return round(side * (downsample or 1))


def read_tensor(path: Path) -> np.ndarray:
    import torch

    try:
        tensor = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return torch.Tensor.detach(tensor).float().numpy()
    except Exception:  # An unpickler may raise anything.
        raise Refusal(
            f"{path} is damaged, or holds something other than one tensor. Replace or remove the file."
        ) from None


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
