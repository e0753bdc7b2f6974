"""Large 40× slides with tissue from edge to edge, which are small on disk and real work to decode.

A slide holds a few dozen stored tiles, and its table of offsets points at them again and again. That is fair as long
as no reader remembers a decoded tile by its offset or its content.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile

from benchmarks.aperio import encode_422, encode_rgb_jpeg
from cdnet.geometry import TILE_MPP, TILE_PX
from cdnet.operations.demo import CLASSES, draw_tissue
from cdnet.slides.jobs import ReadJob

MPP = 0.2528
"""As on many TCGA slides. It is not exactly 0.25, so tiles have to be resampled."""

TILE_SIDE = round(TILE_PX * TILE_MPP / MPP)
"""The side of a tile in the slide's own pixels."""

_DISTINCT_ACROSS = 6
# These give about the bytes of real tissue: 19 kB in 240 px of RGB JPEG, and 13 kB in 256 px of JPEG 2000.
_JPEG_QUALITY, _JPEG2000_PSNR = 40, 37.3


@dataclass(frozen=True)
class Format:
    codec: str
    stored_px: int

    def __str__(self) -> str:
        return f"{self.codec}, {self.stored_px} px"


JPEG = Format("JPEG", 240)
JPEG2000_240 = Format("JPEG 2000", 240)
JPEG2000_256 = Format("JPEG 2000", 256)


def write_slide(path: Path, kind: Format, tiles_across: int, seed: int = 0, levels: Sequence[int] = (1,)) -> ReadJob:
    """Writes a square slide, and returns all of its tiles. Each seed gives a different file.

    `levels` are the downsamples. A smaller level costs as much to decode as a real one, but is no picture of the first.
    """
    side = tiles_across * TILE_SIDE
    stored, codec_options = _stored_tiles(kind)
    positions = [math.ceil(side // downsample / kind.stored_px) ** 2 for downsample in levels]

    # tifffile writes each distinct stored tile once, and leaves the other positions empty.
    with tifffile.TiffWriter(path) as tiff:
        for downsample, count in zip(levels, positions, strict=True):
            tiff.write(
                islice(chain(stored, repeat(b"")), count),
                shape=(side // downsample, side // downsample, 3),
                dtype="uint8",
                tile=(kind.stored_px, kind.stored_px),
                photometric="rgb",
                description=f"Aperio Image Library v12\r\n{side}x{side}|AppMag = 40|MPP = {MPP}",
                metadata=None,
                **codec_options,
            )
    rng = np.random.default_rng(seed)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for page, count in zip(tiff.pages, positions, strict=True):
            picks = rng.integers(min(len(stored), count), size=count)
            for name in ("TileOffsets", "TileByteCounts"):
                page.tags[name].overwrite(np.array(page.tags[name].value)[picks].tolist())

    corners = [(x, y) for y in range(0, side, TILE_SIDE) for x in range(0, side, TILE_SIDE)]
    return ReadJob(str(path), np.array(corners), TILE_SIDE)


def mean_stored_bytes(kind: Format) -> int:
    stored, _ = _stored_tiles(kind)
    return sum(map(len, stored)) // len(stored)


@cache
def _stored_tiles(kind: Format) -> tuple[list[bytes], dict[str, Any]]:
    """The encoded tiles, and what tifffile must be told about their codec."""
    picture, px = _picture(), kind.stored_px
    starts = range(0, _DISTINCT_ACROSS * px, px)
    squares = [np.ascontiguousarray(picture[y : y + px, x : x + px]) for y in starts for x in starts]
    if kind.codec == JPEG.codec:
        tables, streams = zip(*(encode_rgb_jpeg(square, _JPEG_QUALITY) for square in squares), strict=True)
        options = {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}, "jpegtables": tables[0]}
        return list(streams), options
    return [encode_422(square, _JPEG2000_PSNR) for square in squares], {"compression": 33003}


@cache
def _picture() -> np.ndarray:
    """The demo's tissue, with fine grain in its brightness and in its colour, as a scan has."""
    rng = np.random.default_rng(0)
    tissue = draw_tissue(CLASSES[0], np.zeros((2, 3)), rng)
    half = len(tissue) // 2
    grain = rng.normal(0, 9, (half, half, 1)) + rng.normal(0, 7, (half, half, 3))
    grain = cv2.resize(grain.astype(np.float32), tissue.shape[:2], interpolation=cv2.INTER_CUBIC)
    return (tissue + grain).clip(0, 255).astype(np.uint8)
