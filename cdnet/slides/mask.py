"""A slide's mask of tissue and ink, on which any grid can be laid."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from cdnet.errors import check_version

VERSION = 1
TISSUE_COLOUR, INK_COLOUR = (0, 150, 60), (235, 120, 0)
"""The green and the orange of previews, QuPath's outlines and the viewer."""
_TISSUE, _INK = 255, 96
"""The grey levels in the stored picture. Glass is black."""


@dataclass(frozen=True)
class SlideMask:
    """Its top-left corner is that of the scanned area."""

    tissue: np.ndarray
    """Where tissue was found, inside the slide's regions if it has any. It never overlaps the ink."""
    ink: np.ndarray
    step: float
    """The side of one of its pixels, in level-0 pixels."""
    origin: tuple[int, int] = (0, 0)
    """Where its corner lies in the frame of the tile tables. The stored picture does not hold it."""

    def save(self, path: Path) -> None:
        from PIL import Image, PngImagePlugin

        facts = PngImagePlugin.PngInfo()
        facts.add_text("cdnet.version", str(VERSION))
        facts.add_text("cdnet.step", repr(self.step))
        Image.fromarray(self.grey_levels()).save(path, pnginfo=facts, compress_level=1)

    @classmethod
    def load(cls, path: Path, origin: tuple[int, int] = (0, 0)) -> Self:
        from PIL import Image

        with Image.open(path) as image:
            check_version(path, int(image.info["cdnet.version"]), VERSION)
            levels = np.asarray(image)
            return cls(levels == _TISSUE, levels == _INK, float(image.info["cdnet.step"]), origin)

    def grey_levels(self) -> np.ndarray:
        return self.tissue * np.uint8(_TISSUE) + self.ink * np.uint8(_INK)
