"""STAMP: `ENCODER/SLIDE.h5`, with corners and sizes in micrometres."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from cdnet.cohort.splits import Case
from cdnet.errors import Refusal
from cdnet.exchange import hdf5
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import PatchGrid, SlideFeatures, Tables, refuse_unknown_scale, refuse_unknown_size

FEATURES = "feats"
_OLDEST_STRIDE = 224


def recognises(file: h5py.File) -> bool:
    return FEATURES in file


def origin(file: h5py.File) -> Origin:
    side_um = _stated_um(file)
    side_px = hdf5.number(file, "tile_size_px")
    mpp = side_um / side_px if side_um and side_px else None
    encoder = hdf5.text(file, "encoder") or hdf5.text(file, "extractor")  # The first is a slide encoder.
    return Origin(encoder=encoder, patch_um=side_um, mpp=mpp)


def slide_mpp(file: h5py.File) -> float | None:
    return None


def patch_grid(file: h5py.File, mpp: float | None, patch_um: float | None) -> PatchGrid:
    xy_um = hdf5.corners(file)
    if xy_um is None:
        return PatchGrid(mpp=mpp)
    slide_id = Path(file.filename).stem
    size_um = _stated_um(file)
    if not size_um:
        # In STAMP's oldest files, coordinates advance by 224 per patch, whatever its size.
        if (np.round(xy_um) % _OLDEST_STRIDE).any():
            return PatchGrid(mpp=mpp)
        size_um = patch_um or refuse_unknown_size(slide_id)
        xy_um = xy_um * (size_um / _OLDEST_STRIDE)
    mpp = mpp or refuse_unknown_scale(slide_id)
    return PatchGrid(np.round(xy_um.astype(np.float64) / mpp).astype(np.int64), round(size_um / mpp), mpp)


def _stated_um(file: h5py.File) -> float | None:
    older = hdf5.number(file, "tile_size") if hdf5.text(file, "unit") == "um" else None
    return hdf5.number(file, "tile_size_um") or older


def write(folder: Path, slide: SlideFeatures) -> None:
    """Writes float32. STAMP's own files hold float16, but it converts whatever it reads to float32."""
    xy, size, mpp = slide.located("STAMP")
    with hdf5.created(folder / slide.encoder / f"{slide.slide_id}.h5", slide) as file:
        file[FEATURES] = slide.features
        file["coords"] = (xy * mpp).astype(np.float32)
        file.attrs.update(
            tile_size_um=size * mpp,
            tile_size_px=slide.patch_px,
            unit="um",
            feat_type="tile",
            extractor=slide.encoder,
        )


def tables(cases: Sequence[Case]) -> Tables:
    labels: dict[str, str] = {}
    for case in cases:
        first = labels.setdefault(case.patient, case.label)
        if first != case.label:
            raise Refusal(
                f"STAMP has one label per patient, but the slides of {case.patient} are {first} and {case.label}. "
                "Export without --labels, or leave one of them out of the sheet."
            )
    return {
        "slide_table.csv": {
            "PATIENT": [case.patient for case in cases],
            "FILENAME": [f"{case.slide_id}.h5" for case in cases],
        },
        "clini_table.csv": {"PATIENT": list(labels), "label": list(labels.values())},
    }
