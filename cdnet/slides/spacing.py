"""Measures how far apart the patches of a grid lie."""

import numpy as np

_ROUNDING = 0.02
"""Rounding to whole pixels can make adjacent patches seem to overlap by this share of their side."""


def grid_step(xy: np.ndarray) -> float | None:
    """Returns the commonest distance between neighbours in a row or column, or None if no patch has a neighbour."""
    gaps = []
    for along, across in (xy.T, xy.T[::-1]):
        order = np.lexsort((along, across))
        distances = np.diff(along[order])
        gaps.append(distances[(np.diff(across[order]) == 0) & (distances > 0)])
    distances, counts = np.unique(np.concatenate(gaps), return_counts=True)
    return float(distances[counts.argmax()]) if len(distances) else None


def measured_overlap(xy: np.ndarray, size: int) -> float | None:
    """Returns the share of a patch's side that neighbours have in common, or None if no patch has a neighbour."""
    step = grid_step(xy)
    if step is None:
        return None
    overlap = 1 - step / size
    return overlap if overlap > _ROUNDING else 0.0
