"""Chooses the pyramid level for a coarse encoder.

A smaller level is many times quicker to read than the full scan, but some have false colours or lie out of place.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from cdnet import compute
from cdnet.slides.jobs import LevelRule
from cdnet.slides.readers.base import Damaged, Reader, same_picture
from cdnet.slides.readers.choose import best_level, open_reader
from cdnet.slides.resample import resample, window
from cdnet.slides.slide import Level, Slide

_PROBE_PX = 64
"""The side of each square that is compared, in pixels of the smaller level."""


def choose_level(slide: Slide, rule: LevelRule, choice: str) -> Level:
    """Returns the coarsest level that the rule allows."""
    coarsest = best_level(slide, rule.step)
    trusted = best_level(slide, min(rule.step, rule.trusted_step))
    for level in reversed(slide.levels):
        if trusted.downsample < level.downsample <= coarsest.downsample:
            if _agrees(slide, level, trusted, rule.probes, choice):
                return level
            compute.fall_back("Some slides are read more slowly, because a smaller level differs from the full scan.")
    return trusted


def _agrees(slide: Slide, level: Level, trusted: Level, probes: Sequence[tuple[int, int]], choice: str) -> bool:
    """Returns whether the two levels show the same picture around every probe that can be read."""
    readers = [open_reader(slide, one, level.downsample, choice) for one in (level, trusted)]
    size = round(_PROBE_PX * level.downsample)
    verdicts = []
    for x, y in probes:
        with suppress(Damaged):
            verdicts.append(same_picture(*(_square(reader, x - size // 2, y - size // 2, size) for reader in readers)))
    return bool(verdicts) and all(verdicts)


def _square(reader: Reader, x: int, y: int, size: int) -> np.ndarray:
    box, start = window(x, y, size, reader.step, reader.shift)
    out = np.empty((_PROBE_PX, _PROBE_PX, 3), np.uint8)
    return resample(reader.read(box), start, size / _PROBE_PX / reader.step, out)
