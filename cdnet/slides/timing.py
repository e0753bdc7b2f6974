"""Times the decoding of a few tiles, for an estimate."""

import time
from contextlib import suppress

import numpy as np

from cdnet.slides.jobs import ReadJob
from cdnet.slides.readers.base import Damaged
from cdnet.slides.slide import Slide
from cdnet.slides.tiles import TileReader


def time_reading(job: ReadJob, px: int, choice: str) -> tuple[float, float]:
    """Returns the CPU seconds that it takes to open the slide, and to decode one of the job's tiles."""
    out = np.empty((px, px, 3), np.uint8)
    start = time.process_time()
    with Slide(job.path, lazy=True) as slide:
        tiles = TileReader(slide, job.size, choice, px, job.levels, job.apply_icc)
        tiles.expect(job.xy)
        opened = time.process_time()
        for x, y in job.xy.tolist():
            with suppress(Damaged):
                tiles.read(x, y, out)
        return opened - start, (time.process_time() - opened) / max(1, len(job.xy))
