"""TRIDENT: `20x_256px_0px_overlap/features_ENCODER/SLIDE.h5`, and the corners again in `patches/SLIDE_patches.h5`."""

import math
from pathlib import Path

import h5py
import numpy as np

from cdnet.exchange import clam, hdf5
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import PatchGrid, SlideFeatures

FEATURES = "features"
_SLIDE_LEVEL = "slide_features_"
"""The start of a slide encoder's folder. Only that folder names the encoder."""


def recognises(file: h5py.File) -> bool:
    return FEATURES in file and (
        "encoder" in file[FEATURES].attrs or ("coords" in file and "level0_magnification" in file["coords"].attrs)
    )


def origin(file: h5py.File) -> Origin:
    """Returns an origin whose scales are nominal, as TRIDENT's magnifications are."""
    encoder = hdf5.text(file[FEATURES], "encoder")
    folder = Path(file.filename).parent.name
    if not encoder and folder.startswith(_SLIDE_LEVEL):
        encoder = folder.removeprefix(_SLIDE_LEVEL)
    side = _stated(file, "patch_size")
    power = _stated(file, "target_magnification")
    if side and power:
        return Origin(encoder=encoder, patch_um=side * 10 / power, mpp=10 / power)
    return Origin(encoder=encoder, level0_px=clam.stated_size(file)).on_slide_of(slide_mpp(file))


def slide_mpp(file: h5py.File) -> float | None:
    power = _stated(file, "level0_magnification")
    return 10 / power if power else None


def patch_grid(file: h5py.File, mpp: float | None, patch_um: float | None) -> PatchGrid:
    size = clam.stated_size(file)
    side = _stated(file, "patch_size")
    power = _stated(file, "level0_magnification")
    target = _stated(file, "target_magnification")
    if not size and side and power and target:
        size = round(side * power / target)
    shared_px = _stated(file, "overlap")
    overlap = shared_px / side if side and shared_px is not None else None
    width = _stated(file, "level0_width")
    height = _stated(file, "level0_height")
    slide_size = (round(width), round(height)) if width and height else None
    return PatchGrid(hdf5.corners(file), size, mpp, overlap, slide_size)


def _stated(file: h5py.File, name: str) -> float | None:
    return hdf5.number(file["coords"], name) if "coords" in file else None


def write(folder: Path, slide: SlideFeatures) -> None:
    xy, size, _ = slide.located("TRIDENT")
    side = slide.patch_px
    power = 10 / slide.patch_mpp
    shared_px = round(side * (slide.places.overlap or 0))
    job = folder / f"{power:g}x_{side}px_{shared_px}px_overlap"
    attributes = {
        "patch_size": side,
        "patch_size_level0": size,
        # TRIDENT reads `patch_size` times the ratio of these two, so a nominal value would give it other patches.
        "level0_magnification": _whole_if_possible(power * size / side),
        "target_magnification": _whole_if_possible(power),
        "overlap": shared_px,
        "name": slide.slide_id,
    }
    if slide.places.slide_size:
        attributes["level0_width"], attributes["level0_height"] = slide.places.slide_size
    with (
        hdf5.created(job / f"features_{slide.encoder}" / f"{slide.slide_id}.h5", slide) as file,
        hdf5.created(job / "patches" / f"{slide.slide_id}_patches.h5", slide) as patches,
    ):
        file[FEATURES] = slide.features
        file[FEATURES].attrs.update(encoder=slide.encoder, name=slide.slide_id)
        for holder in (file, patches):
            holder.create_dataset("coords", data=np.round(xy).astype(np.int64)).attrs.update(attributes)


def _whole_if_possible(power: float) -> float:
    return round(power) if math.isclose(power, round(power)) else power


tables = clam.tables
"""TRIDENT has no label table of its own. The tools that train on its folders read CLAM's."""
