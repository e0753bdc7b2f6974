"""Decoded stored tiles that worker processes hand each other through shared memory.

There is no lock, which a crashed worker could leave held. Instead a copy counts only if its checksum fits its key, so a
race costs one more decode and never a wrong pixel.
"""

import time

import imagecodecs
import numpy as np

EXCHANGE_BYTES = 64 << 20
"""Holds a whole row of stored tiles of a 40× slide 300,000 px wide. Only what is used takes memory."""
_MOST_ENTRIES = 2048


class Exchange:
    """One slide's view of `memory`, which starts as zeros. Slides that are read at the same time differ in `number`."""

    def __init__(self, memory: np.ndarray, number: int) -> None:
        table, self._pixels = np.split(memory, [4 * 8 * _MOST_ENTRIES])
        self._keys, self._checks, self._unused, self._times = table.view(np.int64).reshape(4, -1)
        self._slide = (number + 1) << 40

    def get(self, row: int, column: int, shape: tuple[int, ...]) -> np.ndarray | None:
        key, places = self._key(row, column), self._places(shape)
        for at in np.flatnonzero(self._keys[: len(places)] == key):
            pixels = places[at].copy()
            if self._checks[at] == _check(key, pixels):
                return pixels
        return None

    def put(self, row: int, column: int, pixels: np.ndarray) -> None:
        """Takes the first free place, or else the oldest."""
        key, places = self._key(row, column), self._places(pixels.shape)
        if len(places):
            at = self._times[: len(places)].argmin()
            self._times[at] = time.monotonic_ns()
            pixels = np.ascontiguousarray(pixels)
            places[at] = pixels
            self._unused[at], self._checks[at] = pixels.size // 3, _check(key, pixels)
            self._keys[at] = key

    def use(self, row: int, column: int, used: int) -> None:
        """Frees a stored tile's place once all its pixels have been used."""
        for at in np.flatnonzero(self._keys == self._key(row, column)):
            self._unused[at] -= used
            if self._unused[at] <= 0:
                self._keys[at] = self._times[at] = 0

    def _key(self, row: int, column: int) -> int:
        return self._slide | row << 20 | column

    def _places(self, shape: tuple[int, ...]) -> np.ndarray:
        size = shape[0] * shape[1] * shape[2]
        count = min(_MOST_ENTRIES, len(self._pixels) // size)
        return self._pixels[: count * size].reshape(count, *shape)


def _check(key: int, pixels: np.ndarray) -> int:
    return key ^ imagecodecs.deflate_crc32(pixels)  # type: ignore[arg-type]  # it takes any buffer
