"""A cache of decoded stored tiles, in memory that the worker processes share.

There is no lock, since a crashed worker could leave one held. Instead, an entry is used only if its checksum matches
its key and pixels. So a race costs one more decode, and never gives a wrong pixel.
"""

import math
import time

import imagecodecs
import numpy as np

SHARED_CACHE_BYTES = 64 << 20
"""This holds a whole row of stored tiles of a 40× slide 300,000 px wide. Only what is used takes memory."""
_MOST_ENTRIES = 2048


class SharedTileCache:
    """One slide's view of `memory`, which starts as zeros. No two slides may have the same `number`."""

    def __init__(self, memory: np.ndarray, number: int) -> None:
        table, self._pixels = np.split(memory, [4 * 8 * _MOST_ENTRIES])
        self._keys, self._checksums, self._unused, self._times = table.view(np.int64).reshape(4, -1)
        self._slide = (number + 1) << 40

    def get(self, row: int, column: int, shape: tuple[int, ...]) -> np.ndarray | None:
        key = self._key(row, column)
        places = self._places(shape)
        for at in np.flatnonzero(self._keys[: len(places)] == key):
            pixels = places[at].copy()
            if self._checksums[at] == _checksum(key, pixels):
                return pixels
        return None

    def put(self, row: int, column: int, pixels: np.ndarray) -> None:
        """Stores the pixels in the first free place, or else in the oldest."""
        key = self._key(row, column)
        places = self._places(pixels.shape)
        if len(places):
            at = self._times[: len(places)].argmin()
            self._times[at] = time.monotonic_ns()
            pixels = np.ascontiguousarray(pixels)
            places[at] = pixels
            self._unused[at] = pixels.size // 3
            self._checksums[at] = _checksum(key, pixels)
            self._keys[at] = key

    def use(self, row: int, column: int, used: int) -> None:
        """Counts `used` more of a stored tile's pixels as read, and frees its place once all of them are."""
        for at in np.flatnonzero(self._keys == self._key(row, column)):
            self._unused[at] -= used
            if self._unused[at] <= 0:
                self._keys[at] = self._times[at] = 0

    def _key(self, row: int, column: int) -> int:
        return self._slide | row << 20 | column

    def _places(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape)
        count = min(_MOST_ENTRIES, len(self._pixels) // size)
        return self._pixels[: count * size].reshape(count, *shape)


def _checksum(key: int, pixels: np.ndarray) -> int:
    return key ^ imagecodecs.deflate_crc32(pixels)  # type: ignore[arg-type]  # it takes any buffer
