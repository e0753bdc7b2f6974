"""Makes the tile index of many slides in parallel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from cdnet import compute
from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slides.detection import Rules, index_slide, read_mask_input, select_tiles
from cdnet.slides.gpu.masks import GpuMasks, gpu_backend
from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.slides.workers import TaskFailed, Workers


def index_slides(
    jobs: Sequence[IndexJob], tiling: TilingSettings, reading: ReadingSettings
) -> Iterator[tuple[int, TileIndex]]:
    """Yields each job's position in `jobs` with its tile index."""
    if not jobs:
        return
    count = min(reading.workers or usable_cores(), len(jobs))
    with thread_pool(count) as pool, indexer(tiling, reading, len(jobs)) as index:
        # The work runs far enough ahead that one slow slide does not leave the other workers idle.
        yield from enumerate(map_ahead(pool, index, jobs, 16 * count))


@contextmanager
def indexer(tiling: TilingSettings, reading: ReadingSettings, slides: int) -> Iterator[Callable[[IndexJob], TileIndex]]:
    """Provides a function that tiles one slide, and that any thread may call.

    A bad slide gives a failed index, even if it crashes or hangs a decoder.
    """
    cores = reading.workers or usable_cores()
    count = min(cores, slides)
    threads = cores // count
    rules = Rules(tiling.min_tissue, tiling.max_ink, tiling.coloured_ink)
    with Workers(count, reading.timeout_seconds) as workers:
        compute.note("devices", "cpu")
        backend = gpu_backend() if reading.reader == "auto" else None
        gpu = GpuMasks(backend) if backend else None

        def index(job: IndexJob) -> TileIndex:
            job = replace(job, fallback_mpp=tiling.mpp)
            try:
                if job.mask or not (gpu and gpu.usable):
                    return workers.call(index_slide, job, reading.reader, threads, rules)
                source = workers.call(read_mask_input, job, reading.reader, threads)
            except TaskFailed as failure:
                return TileIndex("failed", str(failure))
            if isinstance(source, TileIndex):
                return source
            masks = gpu.find(*source.tissue_arguments(rules))
            return select_tiles(source, masks, rules)

        yield index
