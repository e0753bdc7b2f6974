"""What a model made of each tile of one slide."""

from dataclasses import dataclass

import numpy as np

SUMMARY = "summary.jpg"
"""The picture that shows a slide's maps and top tiles together."""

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

    def top(self, most: int) -> np.ndarray:
        """The rows with most attention. The tile's score settles ties, as under mean pooling."""
        return np.lexsort((*self.xy.T, -self.probability[self.shown()], -self.attention[self.shown()]))[:most]

    def columns(self) -> dict[str, np.ndarray]:
        attention = {f"attention_{name}": values for name, values in self.attention.items()}
        return attention | {f"p_{name}": values for name, values in self.probability.items()}
