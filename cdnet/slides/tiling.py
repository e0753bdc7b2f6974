"""The tile index of every slide of a cohort, made in parallel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slides.gpu.masks import GpuMasks, gpu_backend
from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.slides.survey import Rules, index_slide, select_tiles, survey
from cdnet.slides.workers import TaskFailed, Workers


def index_slides(
    jobs: Sequence[IndexJob], tiling: TilingSettings, reading: ReadingSettings
) -> Iterator[tuple[int, TileIndex]]:
    """Each job's position with its index. A bad slide gives a failed index, even if it crashes or hangs a decoder."""
    if not jobs:
        return
    cores = reading.workers or usable_cores()
    count = min(cores, len(jobs))
    rules = Rules(tiling.min_tissue, tiling.max_ink, tiling.coloured_ink)
    with thread_pool(count) as pool, Workers(count, reading.timeout_seconds) as workers:
        backend = gpu_backend() if reading.reader == "auto" else None
        gpu = GpuMasks(backend) if backend else None

        def index(job: IndexJob) -> TileIndex:
            job = job if job.mpp is not None else replace(job, mpp=tiling.mpp)
            try:
                if not (gpu and gpu.usable):
                    return workers.call(index_slide, job, reading.reader, cores // count, rules)
                found = workers.call(survey, job, reading.reader, cores // count)
            except TaskFailed as failure:
                return TileIndex("failed", str(failure))
            if isinstance(found, TileIndex):
                return found
            return select_tiles(found, gpu.find(*found.tissue_arguments(rules)), rules)

        # Far enough ahead that one slow slide does not leave the other workers idle.
        yield from enumerate(map_ahead(pool, index, jobs, 16 * count))
