"""The colour scales of heat maps, in pictures and in the viewer.

A value that says nothing is transparent, so the tissue shows. The colours avoid the pink and purple of H&E. They differ
from those, and from each other, along the blue-yellow axis, which red-green colour-blind readers see.
"""

from dataclasses import dataclass

import numpy as np

from cdnet.report.tile_map import PatchMap, PatchScores

Stops = tuple[tuple[float, tuple[int, int, int, int]], ...]
"""Positions from 0 to 1 along a scale, each with its red, green, blue and opacity."""

_CLEAR_GREEN_YELLOW: Stops = (
    (0, (0, 160, 70, 0)),
    (0.35, (30, 180, 60, 110)),
    (0.7, (160, 220, 20, 145)),
    (1, (255, 240, 0, 170)),
)
_BLUE_CLEAR_ORANGE: Stops = (
    (0, (0, 150, 255, 140)),
    (0.5, (0, 150, 255, 0)),
    (0.5, (255, 150, 0, 0)),
    (1, (255, 150, 0, 150)),
)
_LEAST_TOP_ATTENTION = 2
"""The scale reaches at least this multiple of the mean, so that flat attention looks flat."""


@dataclass(frozen=True)
class Scale:
    title: str
    limits: tuple[float, float]
    """The values at the two ends. Those beyond get the ends' colours."""
    ends: tuple[str, str]
    """The labels of those ends."""
    stops: Stops
    is_logarithmic: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Returns uint8 RGBA, not premultiplied, with the shape of `values` and then 4. NaN is transparent."""
        limits = np.array(self.limits, float)
        within = np.clip(values, *limits)
        if self.is_logarithmic:
            within, limits = np.log(within), np.log(limits)
        return self._colours(np.interp(within, limits, (0, 1)))

    def bar(self, steps: int = 256) -> np.ndarray:
        """Returns the colours from one end to the other for a legend, as uint8 (steps, 4)."""
        return self._colours(np.linspace(0, 1, steps))

    def _colours(self, positions: np.ndarray) -> np.ndarray:
        places, colours = zip(*self.stops, strict=True)
        channels = [np.interp(positions, places, channel) for channel in np.transpose(colours)]
        return np.rint(np.nan_to_num(np.stack(channels, -1))).astype(np.uint8)


def attention_scale(patches: PatchMap) -> Scale:
    """Returns the scale for `patches.attention`. Patches with the mean attention or less are transparent."""
    top = max(_LEAST_TOP_ATTENTION, float(patches.attention.max()))
    shown_class = patches.scores.shown_class
    title = f"Attention for {shown_class}" if shown_class else "Attention"
    if patches.is_flat:
        title += " (nearly uniform)"
    return Scale(title, (1, top), ("mean or less", f"{top:,.1f} × mean"), _CLEAR_GREEN_YELLOW, is_logarithmic=True)


def score_scale(scores: PatchScores) -> Scale:
    """Returns the scale for `scores.values`: blue when low, transparent in the middle, and orange when high."""
    return Scale(f"{scores.title} from each patch alone", scores.limits, scores.ends, _BLUE_CLEAR_ORANGE)
