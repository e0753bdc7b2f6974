"""A model's attention and probabilities for each patch of one slide."""

from dataclasses import dataclass

import numpy as np

SUMMARY = "summary.jpg"
"""The file that shows a slide's heat maps and top patches together."""
_FLAT_BELOW = 1.5
"""Attention counts as flat if no patch gets this multiple of the mean."""

Bounds = tuple[int, int, int, int]
"""x, y, width and height of a slide's scanned area, in level-0 pixels."""


@dataclass(frozen=True)
class PatchMap:
    xy: np.ndarray
    """(N, 2): the patches' corners, in level-0 pixels."""
    size: int
    attention: dict[str, np.ndarray]
    """(N,) for each class that has an output, scaled to a mean of 1."""
    probability: dict[str, np.ndarray]
    """(N,) for each class: its probability if that patch were the whole slide."""
    predicted: str

    def shown(self, name: str | None = None) -> str:
        """Returns the class whose maps explain a prediction of `name`. A model with one output has only one."""
        name = name or self.predicted
        return name if name in self.attention else next(iter(self.attention))

    @property
    def is_flat(self) -> bool:
        """Whether no patch stands out. That happens with mean pooling, or if the training slides were uniform."""
        return bool(self.attention[self.shown()].max() < _FLAT_BELOW)

    def top(self, most: int) -> np.ndarray:
        """Returns the rows with the most attention or, if attention is flat, with the highest probability."""
        values = (self.probability if self.is_flat else self.attention)[self.shown()]
        return np.lexsort((*self.xy.T, -values))[:most]

    def columns(self) -> dict[str, np.ndarray]:
        attention = {f"attention_{name}": values for name, values in self.attention.items()}
        return attention | {f"p_{name}": values for name, values in self.probability.items()}
