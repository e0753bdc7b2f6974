"""Cohorts of any size, whose slides are cheap to write because they share their stored tiles."""

import csv
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile

from cdnet.geometry import TILE_MPP
from cdnet.operations.demo import CLASSES, draw_tissue

_STORED_PX, _SITES = 224, 20
_LEAST_BYTES = 1 << 20
"""The store remembers the checksums of files from this size up, as it does for real slides."""


def write_cohort(folder: Path, slides: int, across: int = 1) -> None:
    """`slides/` and `labels.csv`: two classes, 20 sites, and a second slide for one patient in nine."""
    (folder / "slides").mkdir(parents=True)
    rows = [("slide_id", "patient_id", "site", "label")]
    for number in range(slides):
        patient = number - number // 10
        rows.append((f"S{number:05}", f"P{patient:05}", f"H{patient // 2 % _SITES}", CLASSES[patient % 2]))
        write_slide(folder / "slides" / f"{rows[-1][0]}.svs", rows[-1][-1], across, number)
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as sheet:
        csv.writer(sheet).writerows(rows)


def write_slide(path: Path, label: str, across: int, seed: int) -> None:
    """`across` × `across` tiles of tissue at 20×, in a margin of glass."""
    stored = 4 * (across + 1)
    side, rng = stored * _STORED_PX, np.random.default_rng(seed)

    def tiles() -> Iterator[bytes]:
        tissue, glass = _stored_tiles(label)
        for place in np.ndindex(stored, stored):
            yield tissue[rng.integers(len(tissue))] if max(place) < 4 * across else glass

    header = f"Aperio Image Library v12\r\n{side}x{side}|AppMag = 20|MPP = {TILE_MPP}"
    layout = {"shape": (side, side, 3), "dtype": "uint8", "tile": (_STORED_PX, _STORED_PX), "subsampling": (2, 2)}
    tifffile.imwrite(path, tiles(), compression="jpeg", description=header, metadata=None, **layout)
    with path.open("ab") as file:
        file.truncate(max(_LEAST_BYTES, file.tell()))


@cache
def _stored_tiles(label: str) -> tuple[list[bytes], bytes]:
    def encode(pixels: np.ndarray) -> bytes:
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 80, colorsubsampling="420")

    tissue = draw_tissue(label, np.zeros((2, 3)), np.random.default_rng(0))
    corners = range(0, len(tissue), _STORED_PX)
    squares = [tissue[y : y + _STORED_PX, x : x + _STORED_PX] for y in corners for x in corners]
    return [encode(square) for square in squares], encode(np.full_like(squares[0], 243))
