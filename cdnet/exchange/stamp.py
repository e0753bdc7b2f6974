"""STAMP: `ENCODER/SLIDE.h5`, with corners and sizes in micrometres."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from cdnet.cohort.splits import Case
from cdnet.errors import Refusal
from cdnet.exchange import hdf5
from cdnet.exchange.slide import Places, SlideFeatures, Tables, pixels_at_20x, refuse_unknown_scale

FEATURES = "feats"
_OLDEST_STRIDE, _OLDEST_TILE_UM = 224, 256


def recognises(file: h5py.File) -> bool:
    return FEATURES in file


def encoder(file: h5py.File) -> str | None:
    return hdf5.text(file, "extractor")


def places(file: h5py.File, mpp: float | None) -> Places:
    if (xy_um := hdf5.corners(file)) is None:
        return Places(mpp=mpp)
    size_um = hdf5.number(file, "tile_size_um") or (hdf5.text(file, "unit") == "um" and hdf5.number(file, "tile_size"))
    if not size_um:
        if (np.round(xy_um) % _OLDEST_STRIDE).any():
            return Places(mpp=mpp)
        xy_um, size_um = xy_um * (_OLDEST_TILE_UM / _OLDEST_STRIDE), _OLDEST_TILE_UM
    mpp = mpp or refuse_unknown_scale(Path(file.filename).stem)
    return Places(np.round(xy_um.astype(np.float64) / mpp).astype(np.int64), round(size_um / mpp), mpp)


def write(folder: Path, slide: SlideFeatures) -> None:
    """STAMP's own files hold float16. It converts whatever it reads to float32, so nothing need be rounded."""
    xy, size, mpp = slide.located("STAMP")
    with hdf5.created(folder / slide.encoder / f"{slide.slide_id}.h5", slide) as file:
        file[FEATURES], file["coords"] = slide.features, (xy * mpp).astype(np.float32)
        file.attrs.update(
            tile_size_um=size * mpp,
            tile_size_px=pixels_at_20x(size, mpp),
            unit="um",
            feat_type="tile",
            extractor=slide.encoder,
        )


def tables(cases: Sequence[Case]) -> Tables:
    labels: dict[str, str] = {}
    for case in cases:
        if (first := labels.setdefault(case.patient, case.label)) != case.label:
            raise Refusal(
                f"STAMP has one label a patient, but the slides of {case.patient} are {first} and {case.label}. "
                "Export without --labels, or leave one of them out of the sheet."
            )
    return {
        "slide_table.csv": {
            "PATIENT": [case.patient for case in cases],
            "FILENAME": [f"{case.slide_id}.h5" for case in cases],
        },
        "clini_table.csv": {"PATIENT": list(labels), "label": list(labels.values())},
    }
