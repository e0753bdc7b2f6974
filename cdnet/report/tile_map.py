"""A model's attention and prediction for each patch of one slide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

SUMMARY = "summary.jpg"
"""The file that shows a slide's heat maps and top patches together."""
_FLAT_BELOW = 1.5
"""Attention counts as flat if no patch gets this multiple of the mean."""
_APART = 0.95
"""Patches whose corners are this share of a side apart do not overlap, beyond rounding."""

Bounds = tuple[int, int, int, int]
"""x, y, width and height of a slide's scanned area, in level-0 pixels."""


@dataclass(frozen=True)
class PatchScores:
    """What the model would predict if each patch were the whole slide."""

    title: str
    values: np.ndarray
    """(N,): the values to draw."""
    limits: tuple[float, float]
    """The ends of the colour scale. They are the same for all of a model's slides."""
    ends: tuple[str, str]
    """The labels of those ends."""
    describe: Callable[[float], str]
    columns: dict[str, np.ndarray]
    """(N,) for each column of the patches' table."""
    shown_class: str | None = None
    """The class that the maps are for, in classification."""
    classes: Sequence[str] = ()
    class_of_patch: Sequence[str] = ()
    """Each patch's class, grade or risk group, from `classes`. Regression has none."""


@dataclass(frozen=True)
class PatchMap:
    xy: np.ndarray
    """(N, 2): the patches' corners, in level-0 pixels."""
    size: int
    attention_by_output: dict[str | None, np.ndarray]
    """(N,) for each of the network's outputs, scaled to a mean of 1. The key is the output's class, if it has one."""
    scores: PatchScores
    mpp: float | None = None
    """The µm per level-0 pixel, if known."""

    @property
    def attention(self) -> np.ndarray:
        """The attention that explains the slide's prediction."""
        return self.attention_by_output[self.scores.shown_class]

    @property
    def is_flat(self) -> bool:
        """Whether no patch stands out. That happens with mean pooling, or if the training slides were uniform."""
        return bool(self.attention.max() < _FLAT_BELOW)

    def top(self, most: int) -> np.ndarray:
        """Returns the rows with the most attention or, if attention is flat, with the highest score.

        A patch that overlaps a better one is passed over, since it shows much the same tissue.
        """
        values = self.scores.values if self.is_flat else self.attention
        candidates = np.lexsort((*self.xy.T, -values))
        chosen: list[int] = []
        while len(candidates) and len(chosen) < most:
            chosen.append(candidates[0])
            distances = np.abs(self.xy[candidates] - self.xy[candidates[0]]).max(axis=1)
            candidates = candidates[distances >= _APART * self.size]
        return np.array(chosen, int)

    def columns(self) -> dict[str, np.ndarray]:
        by_output = self.attention_by_output.items()
        attention = {f"attention_{name}" if name else "attention": values for name, values in by_output}
        return attention | self.scores.columns
