"""TRIDENT: `20x_896px_0px_overlap/features_ENCODER/SLIDE.h5`, and the corners again in `patches/SLIDE_patches.h5`."""

from pathlib import Path

import h5py
import numpy as np

from cdnet.exchange import clam, hdf5
from cdnet.exchange.origin import Origin, nominal_power
from cdnet.exchange.slide import PatchGrid, SlideFeatures, pixels_at_20x

FEATURES = "features"


def recognises(file: h5py.File) -> bool:
    return FEATURES in file and (
        "encoder" in file[FEATURES].attrs or ("coords" in file and "level0_magnification" in file["coords"].attrs)
    )


def origin(file: h5py.File) -> Origin:
    """Returns an origin whose scales are nominal, as TRIDENT's magnifications are."""
    encoder = hdf5.text(file[FEATURES], "encoder")
    side = _stated(file, "patch_size")
    power = _stated(file, "target_magnification")
    if side and power:
        return Origin(encoder=encoder, patch_um=side * 10 / power, mpp=10 / power)
    size = _stated(file, "patch_size_level0")
    return Origin(encoder=encoder, level0_px=round(size) if size else None).on_slide_of(slide_mpp(file))


def slide_mpp(file: h5py.File) -> float | None:
    power = _stated(file, "level0_magnification")
    return 10 / power if power else None


def patch_grid(file: h5py.File, mpp: float | None, patch_um: float | None) -> PatchGrid:
    size = _stated(file, "patch_size_level0")
    side = _stated(file, "patch_size")
    power = _stated(file, "level0_magnification")
    target = _stated(file, "target_magnification")
    if not size and side and power and target:
        size = side * power / target
    return PatchGrid(hdf5.corners(file), round(size) if size else None, mpp)


def _stated(file: h5py.File, name: str) -> float | None:
    return hdf5.number(file["coords"], name) if "coords" in file else None


def write(folder: Path, slide: SlideFeatures) -> None:
    xy, size, mpp = slide.located("TRIDENT")
    side = pixels_at_20x(size, mpp)
    job = folder / f"20x_{side}px_0px_overlap"
    attributes = {
        "patch_size": side,
        "patch_size_level0": size,
        "level0_magnification": nominal_power(mpp),
        "target_magnification": 20,
        "overlap": 0,
        "name": slide.slide_id,
    }
    with (
        hdf5.created(job / f"features_{slide.encoder}" / f"{slide.slide_id}.h5", slide) as file,
        hdf5.created(job / "patches" / f"{slide.slide_id}_patches.h5", slide) as patches,
    ):
        file[FEATURES] = slide.features
        file[FEATURES].attrs.update(encoder=slide.encoder, name=slide.slide_id)
        for holder in (file, patches):
            holder.create_dataset("coords", data=np.round(xy).astype(np.int64)).attrs.update(attributes)


tables = clam.tables
"""TRIDENT has no label table of its own. The tools that train on its folders read CLAM's."""
