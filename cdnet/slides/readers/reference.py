"""The reference reader, which is the format's own library. The faster readers are compared with it."""

import numpy as np

from cdnet.slides.readers.base import FullSizeReader
from cdnet.slides.slide import Box, Level, Slide


class SourceReader(FullSizeReader):
    def __init__(self, slide: Slide, level: Level, reduction: int) -> None:
        super().__init__(slide, level, reduction)
        self.name = slide.source.name

    def _decode(self, box: Box) -> np.ndarray:
        return self.slide.source.read(self.level, box)
