"""What a model made of each tile of one slide."""

from dataclasses import dataclass

import numpy as np

SUMMARY = "summary.jpg"
"""The picture that shows a slide's maps and top tiles together."""
_STANDS_OUT = 1.5

Bounds = tuple[int, int, int, int]
"""x, y, width and height of a slide's scanned area, in level-0 pixels."""


@dataclass(frozen=True)
class TileMap:
    xy: np.ndarray
    """(N, 2) level-0 corners."""
    size: int
    attention: dict[str, np.ndarray]
    """(N,) for each class that has an output, in multiples of an even share: their mean is 1."""
    probability: dict[str, np.ndarray]
    """(N,) for each class: what the model would say of that tile alone."""
    predicted: str

    def shown(self, name: str | None = None) -> str:
        """The class whose maps explain the choice of `name`. A model with one output has maps for only one."""
        name = name or self.predicted
        return name if name in self.attention else next(iter(self.attention))

    @property
    def is_flat(self) -> bool:
        """Whether no tile stands out, as under mean pooling, or after training on slides of one tissue throughout."""
        return bool(self.attention[self.shown()].max() < _STANDS_OUT)

    def top(self, most: int) -> np.ndarray:
        """The rows with most attention or, where that is flat, with the highest probability."""
        values = (self.probability if self.is_flat else self.attention)[self.shown()]
        return np.lexsort((*self.xy.T, -values))[:most]

    def columns(self) -> dict[str, np.ndarray]:
        attention = {f"attention_{name}": values for name, values in self.attention.items()}
        return attention | {f"p_{name}": values for name, values in self.probability.items()}


def chance(probability: float) -> str:
    """Rounding must not claim certainty."""
    return "p > 0.99" if probability > 0.99 else "p < 0.01" if probability < 0.01 else f"p = {probability:.2f}"
