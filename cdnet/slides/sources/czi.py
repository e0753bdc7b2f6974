"""Zeiss CZI. Zeiss's own pylibCZIrw, which is optional, reads the files that OpenSlide refuses."""

import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np

from cdnet.errors import Refusal
from cdnet.slides.sources import samples
from cdnet.slides.sources.base import (
    Box,
    Damaged,
    Level,
    SlideSource,
    cut_short,
    not_bright_field,
    parsing,
    refuse_large_piece,
    several,
    stated,
)
from cdnet.slides.sources.openslide import OpenSlideSource

_BITS = {"Bgr24": 8, "Bgr48": 16}
_DIMENSIONS = {"Z": "focal planes (a z-stack)", "T": "time points", "C": "channels"}
_CACHE_BYTES = 128 << 20
_DIRECTORY_POSITION = slice(84, 92)
"""The bytes of the file's header that say where its table of subblocks is."""


def open_source(path: str, lazy: bool) -> SlideSource:
    try:
        return OpenSlideSource(path, lazy)
    except Refusal as refusal:
        try:
            from pylibCZIrw import czi
        except ImportError:
            raise Refusal(f"{refusal} Zeiss's own library may read it: install cdnet's czi extra.") from refusal
    return CziSource(path, czi)


class CziSource(SlideSource):
    name = "pylibczirw"

    def __init__(self, path: str, czi: Any) -> None:
        _refuse_cut_short(Path(path))
        self._lock = threading.Lock()
        with ExitStack() as opened, parsing("CZI"):
            self._reader = czi.CziReader(path, cache_options=czi.CacheOptions(max_memory_usage=_CACHE_BYTES))
            opened.callback(self._reader.close)
            bits = self._bits_of_one_picture()
            self._area = area = Box(*self._reader.total_bounding_rectangle_no_pyramid)
            self.levels = [
                Level(index, area.width // factor, area.height // factor, factor)
                for index, factor in enumerate(self._downsamples(bits))
            ]
            metadata = ElementTree.fromstring(self._reader.raw_metadata)
            stated_bits = int(metadata.findtext("Metadata/Information/Image/ComponentBitCount") or bits)
            self._white = 2 ** (stated_bits if 8 <= stated_bits <= bits else bits) - 1
            self.properties = stated("zeiss", _micrometres(metadata, "X"), _micrometres(metadata, "Y"))
            if bits > 8:
                with suppress(Damaged):
                    middle = Box(area.width // 2, area.height // 2, 1024, 1024)
                    samples.refuse_other_range(float(self._read(middle, 1, background=0).max()), self._white)
            opened.pop_all()

    def decode(self, level: Level, box: Box) -> np.ndarray:
        factor = int(level.downsample)
        pixels = samples.to_8_bit(self._read(box.times(factor), factor, background=1), self._white)
        if pixels.shape[:2] != (box.height, box.width):  # The library may round the size down.
            pixels = cv2.resize(pixels, (box.width, box.height))
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)

    def close(self) -> None:
        self._reader.close()

    def _read(self, box: Box, factor: int, background: int) -> np.ndarray:
        """Returns the BGR samples of a box of level-0 pixels, shrunk by `factor`."""
        region = self._area.x + box.x, self._area.y + box.y, box.width, box.height
        try:
            with self._lock:
                return self._reader.read(roi=region, zoom=1 / factor, background_pixel=(background,) * 3)
        except (RuntimeError, ValueError) as error:
            raise Damaged(str(error)) from error

    def _bits_of_one_picture(self) -> int:
        """Returns the bits of a sample. Refuses a file that holds anything but one picture in colour."""
        types = list(self._reader.pixel_types.values())
        if not types[0].startswith("Bgr"):
            raise not_bright_field(f"its channels are grey ({', '.join(types)})")
        if types[0] not in _BITS:
            raise Refusal(f"unsupported: the CZI has pixels of the type {types[0]}. Save it as 8-bit RGB.")
        if (n_scenes := len(self._reader.scenes_bounding_rectangle)) > 1:
            raise several(n_scenes, "scenes")
        for dimension, (start, end) in self._reader.total_bounding_box.items():
            if dimension not in "XY" and end - start > 1:
                raise several(end - start, _DIMENSIONS.get(dimension, f"planes along the dimension {dimension}"))
        return _BITS[types[0]]

    def _downsamples(self, bits: int) -> list[int]:
        """Returns the factors of the pyramid's layers. Refuses a subblock that is too large to decode."""
        sizes = set()

        def note(_: int, subblock: Any) -> bool:
            sizes.add((subblock.physicalSize.w, subblock.physicalSize.h, subblock.logicalRect.w))
            return True

        self._reader.enumerate_subblocks(note)
        factors = {1}
        for width, height, covered in sizes:
            refuse_large_piece("a subblock", width, height, 3 * bits // 8)
            if width >= 256:  # The factor of a narrower one is lost in rounding.
                factors.add(max(1, round(covered / width)))
        return sorted(factor for factor in factors if factor <= min(self._area.width, self._area.height))


def _refuse_cut_short(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(_DIRECTORY_POSITION.stop)
    size = path.stat().st_size
    if header.startswith(b"ZISRAWFILE") and int.from_bytes(header[_DIRECTORY_POSITION], "little") >= size:
        raise cut_short(size)


def _micrometres(metadata: ElementTree.Element, axis: str) -> float | None:
    metres = metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value")
    return round(1e6 * float(metres or 0), 9) or None
