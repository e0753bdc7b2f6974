"""Chooses the pyramid level for a coarse encoder.

A smaller level is many times quicker to read than the full scan, but some have false colours or lie out of place.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from cdnet import compute
from cdnet.geometry import TILE_MPP, TileSpec
from cdnet.slides.jobs import LevelRule
from cdnet.slides.mask import SlideMask
from cdnet.slides.readers.base import Damaged, Reader, same_picture
from cdnet.slides.readers.choose import best_level, open_reader
from cdnet.slides.resample import resample, window
from cdnet.slides.slide import Slide

PROBE_PX = 64
"""The side of each square that is compared, at the scale that is wanted."""
_GLASS_PROBES, _TISSUE_PROBES = 2, 3
_NEAR_PX, _FAR_PX = 11, 21
"""Glass is probed where a square of this first size on the mask holds no tissue, and one of the second does."""
_FLAT_BELOW = 4
"""A square whose grey levels have a smaller standard deviation is plain glass."""
_GLASS_CAST = 1
"""An encoder's features change even if the colour of plain glass is off by this many grey levels."""


def level_rule(spec: TileSpec, mask: SlideMask | None, mpp: float, origin: Sequence[int]) -> LevelRule:
    """Returns which levels a grid may be read from. `origin` is the corner of the scanned area.

    Without a mask no level can be checked, so the full scan is read.
    """
    step = spec.level_mpp / mpp
    if not spec.checks_level or spec.level_mpp <= TILE_MPP:
        return LevelRule(step, step)
    if not mask:
        return LevelRule(step, TILE_MPP / mpp)
    near, far = (cv2.dilate(mask.tissue.astype(np.uint8), np.ones((px, px), np.uint8)) for px in (_NEAR_PX, _FAR_PX))
    points = np.concatenate([_spread(far > near, _GLASS_PROBES), _spread(mask.tissue, _TISSUE_PROBES)])
    probes = ((points + 0.5) * mask.step).astype(int) + origin
    return LevelRule(step, TILE_MPP / mpp, tuple((x, y) for x, y in probes.tolist()))


def _spread(area: np.ndarray, count: int) -> np.ndarray:
    """Returns the (x, y) of up to `count` of the area's pixels, from its top to its bottom."""
    pixels = np.flatnonzero(area)
    chosen = pixels[(2 * np.arange(count) + 1) * len(pixels) // (2 * count)] if len(pixels) else pixels
    return np.stack(np.unravel_index(chosen, area.shape)[::-1], axis=1)


def open_checked_reader(slide: Slide, rule: LevelRule, choice: str) -> Reader:
    """Returns a reader of the coarsest level that the rule allows."""
    trusted = open_reader(slide, best_level(slide, rule.trusted_step), rule.step, choice)
    coarsest = best_level(slide, rule.step)
    size = round(PROBE_PX * rule.step)
    for level in reversed(slide.levels):
        if trusted.level.downsample < level.downsample <= coarsest.downsample:
            reader = open_reader(slide, level, rule.step, choice)
            if rule.probes and all(_agree(reader, trusted, x, y, size) for x, y in rule.probes):
                return reader
            compute.fall_back("Some slides are read more slowly, because a smaller level differs from the full scan.")
    return trusted


def _agree(reader: Reader, trusted: Reader, x: int, y: int, size: int) -> bool:
    """Returns whether both show the same picture around this point. If either is damaged there, they do not."""
    try:
        ours, theirs = (_square(one, x - size // 2, y - size // 2, size) for one in (reader, trusted))
    except Damaged:
        return False
    cast = np.abs(ours.mean(axis=(0, 1)) - theirs.mean(axis=(0, 1))).max()
    is_glass = theirs.std(axis=(0, 1)).max() < _FLAT_BELOW
    return same_picture(ours, theirs) and not (is_glass and cast > _GLASS_CAST)


def _square(reader: Reader, x: int, y: int, size: int) -> np.ndarray:
    box, start = window(x, y, size, reader.step, reader.shift)
    out = np.empty((PROBE_PX, PROBE_PX, 3), np.uint8)
    return resample(reader.read(box), start, size / PROBE_PX / reader.step, out)
