"""Filters over a square around each pixel, for NumPy and CuPy alike.

They are made of whole-array operations on integers, so they are quick and give the same result on both.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

Array = Any
"""A NumPy or CuPy array."""


class Filters:
    def __init__(self, xp: ModuleType, um_per_px: float) -> None:
        self.xp = xp
        self.um_per_px = um_per_px

    def pixels(self, um: float) -> int:
        return max(1, round(um / self.um_per_px))

    def area_mm2(self, mask: Array) -> float:
        return int(self.xp.count_nonzero(mask)) * self.um_per_px**2 / 1e6

    def dilation(self, image: Array, radius_um: float) -> Array:
        return self._reduce(self.xp.maximum, image, radius_um)

    def erosion(self, image: Array, radius_um: float) -> Array:
        return self._reduce(self.xp.minimum, image, radius_um)

    def opening(self, image: Array, radius_um: float) -> Array:
        return self.dilation(self.erosion(image, radius_um), radius_um)

    def closing(self, image: Array, radius_um: float) -> Array:
        return self.erosion(self.dilation(image, radius_um), radius_um)

    def mean(self, image: Array, radius_um: float) -> Array:
        """Returns the local mean, rounded down. The edge is repeated beyond the image."""
        radius = self.pixels(radius_um)
        padded = self.xp.pad(image, radius, mode="edge").astype(self.xp.int32)
        total = self._reduce(self.xp.add, padded, radius_um)
        total //= (2 * radius + 1) ** 2
        return total[radius:-radius, radius:-radius].astype(image.dtype)

    def grow(self, seeds: Array, within: Array, reach_um: float) -> Array:
        """Returns the seeds, and every pixel that a short path inside `within` connects to them."""
        # Only the rows within reach of a seed can change.
        rows = self.xp.flatnonzero(self.dilation(seeds.any(axis=1, keepdims=True), reach_um))
        grown = seeds[rows]
        allowed = within[rows] | grown
        for _ in range(self.pixels(reach_um)):
            grown = self.dilation(grown, self.um_per_px)
            grown &= allowed
        result = self.xp.zeros_like(seeds)
        result[rows] = grown
        return result

    def _reduce(self, operation: Callable[..., Array], image: Array, radius_um: float) -> Array:
        """Combines each pixel with its neighbours inside the image, down the columns and then along the rows."""
        shifts = range(1, self.pixels(radius_um) + 1)
        columns = image.copy()
        for shift in shifts:
            operation(columns[shift:], image[:-shift], out=columns[shift:])
            operation(columns[:-shift], image[shift:], out=columns[:-shift])
        result = columns.copy()
        for shift in shifts:
            operation(result[:, shift:], columns[:, :-shift], out=result[:, shift:])
            operation(result[:, :-shift], columns[:, shift:], out=result[:, :-shift])
        return result
