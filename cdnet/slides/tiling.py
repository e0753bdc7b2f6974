"""The tile index of every slide of a cohort, made in parallel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.slides.jobs import IndexJob, TileIndex
from cdnet.slides.parallel import map_ahead, thread_pool, usable_cores
from cdnet.slides.survey import Rules, index_slide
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

        def index(job: IndexJob) -> TileIndex:
            job = job if job.mpp is not None else replace(job, mpp=tiling.mpp)
            try:
                return workers.call(index_slide, job, reading.reader, cores // count, rules)
            except TaskFailed as failure:
                return TileIndex("failed", str(failure))

        # Far enough ahead that one slow slide does not leave the other workers idle.
        yield from enumerate(map_ahead(pool, index, jobs, 16 * count))
