"""One pass over slides' pixels that writes outputs for each slide: the loop that packing and embedding share."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow.parquet as pq

from cdnet.config.tiling import ReadingSettings
from cdnet.geometry import TILE_PX
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.slide_io.devices import devices
from cdnet.slide_io.slide_cache import CHANGED, LocalSlide, SlideCache, is_unchanged, with_slide_uri
from cdnet.slides.jobs import LevelRule, ReadJob, SlideEnd, TileBatch
from cdnet.store.outputs import Attempt

if TYPE_CHECKING:
    from torch import Tensor

    from cdnet.slides.stream import TileStreamer

_CONCURRENT_COMMITS = 4


class TileWriter(Protocol):
    """Writes one output of one slide, such as its pack or its features, from batches of tiles."""

    facts: dict[str, Any]
    """What it has found out, for its output's manifest."""

    def add(self, xy: np.ndarray, pixels: "Tensor") -> None: ...


class SlideFault(Exception):
    """A writer raises this to fail the current slide and no other."""


@dataclass(frozen=True)
class ReadOrder:
    """The tiles to read from one slide, and the outputs to make from them."""

    tiled: TiledSlide
    xy: np.ndarray
    outputs: Mapping[str, Callable[[Path], AbstractContextManager[TileWriter]]]
    """For each output's key, a function that opens its writer in a folder."""
    size: int
    """The side of a tile, in level-0 pixels."""
    levels: LevelRule | None = None
    parts: np.ndarray | None = None
    """See `ReadJob.parts`."""
    px: int = TILE_PX
    """The side of a decoded tile."""

    def job(self, path: str) -> ReadJob:
        return ReadJob(path, self.xy, self.size, self.levels, self.tiled.apply_icc, self.parts)


@dataclass
class _SlideInProgress:
    """The unfinished outputs of a slide that is being read."""

    attempts: list[Attempt] = field(default_factory=list)
    writers: list[TileWriter] = field(default_factory=list)
    open_attempts: ExitStack = field(default_factory=ExitStack)
    open_writers: ExitStack = field(default_factory=ExitStack)
    n_tiles: int = 0
    problem: str | None = None

    def close(self) -> None:
        """Closes the writers, and removes the attempts that were not committed."""
        with self.open_attempts, suppress(SlideFault):
            self.open_writers.close()

    def commit(self, end: SlideEnd) -> None:
        with closing(self):
            for attempt, writer in zip(self.attempts, self.writers, strict=True):
                rows = sum(pq.read_metadata(file).num_rows for file in attempt.folder.glob("*.parquet"))
                attempt.commit(
                    n_tiles=self.n_tiles, n_damaged=end.damaged, reader=end.reader, rows=rows, **writer.facts
                )


def read_into(
    run: Run, stage: str, orders: Sequence[ReadOrder], batch_size: int, device: str = "cpu"
) -> dict[str, str]:
    """Commits each order's outputs as soon as it has been read. Returns why the other slides failed, by slide id.

    A slide in a bucket is downloaded once, however many orders it has.
    """

    def finish(number: int, local: LocalSlide, end: SlideEnd) -> None:
        unfinished[local.number].remove(number)
        if not unfinished[local.number]:
            cache.release(local.folder)
        writers.end(number, local.path, end)

    cache = SlideCache(run.settings.storage, tasks=1 if device == "cpu" else len(devices()))
    by_slide = defaultdict(list)
    for number, order in enumerate(orders):
        by_slide[order.tiled.slide_id].append(number)
    unfinished = list(by_slide.values())
    slides = [orders[numbers[0]].tiled.slide for numbers in unfinished]
    with (
        run.store.storage.filling(),
        ThreadPoolExecutor(_CONCURRENT_COMMITS) as committers,
        closing(_OutputWriters(run, stage, orders, committers)) as writers,
        closing(cache.as_they_arrive(slides, writers.report_progress)) as groups,
        _streamer(run.settings.reading, batch_size, device) as streamer,
    ):
        for group in groups:
            by_px = defaultdict(list)
            for number, local in [(number, local) for local in group for number in unfinished[local.number]]:
                if local.path:
                    by_px[orders[number].px].append((number, local, orders[number].job(local.path)))
                else:
                    finish(number, local, SlideEnd(number, 0, CHANGED, ""))
            for px, readable in by_px.items():
                with closing(streamer.stream([job for *_, job in readable], px)) as stream:
                    for item in stream:
                        number, local, _ = readable[item.job]
                        if isinstance(item, SlideEnd):
                            finish(number, local, item)
                        else:
                            writers.add(number, item)
        writers.wait_for_commits()
    return writers.failures


def _streamer(reading: ReadingSettings, batch_size: int, device: str) -> AbstractContextManager["TileStreamer"]:
    if device == "cpu":
        return closing(_new_streamer(reading, batch_size, device))
    return nullcontext(_cached_streamer(reading, batch_size, device))


def _new_streamer(reading: ReadingSettings, batch_size: int, device: str) -> "TileStreamer":
    from cdnet.slides.stream import TileStreamer

    return TileStreamer(reading, batch_size, device)


_cached_streamer = functools.cache(_new_streamer)
"""A GPU's process keeps its decoders from one call to the next. They end with it, and it ends after any error."""


class _OutputWriters:
    """Passes tiles to their slides' writers. Commits run beside the reading, since an upload takes a while."""

    def __init__(self, run: Run, stage: str, orders: Sequence[ReadOrder], committers: Executor) -> None:
        self._run = run
        self._stage = stage
        self._orders = orders
        self._committers = committers
        self._in_progress: dict[int, _SlideInProgress] = {}
        self._commits: deque[Future[None]] = deque()
        self._tiles_done = 0
        self._tiles_total = sum(len(order.xy) for order in orders)
        self.failures: dict[str, str] = {}
        self.report_progress()

    def add(self, number: int, batch: TileBatch) -> None:
        state = self._open(number)
        if state.problem:
            return
        try:
            for writer in state.writers:
                writer.add(self._orders[number].xy[batch.rows], batch.pixels)
        except SlideFault as error:
            state.problem = str(error)
        state.n_tiles += len(batch.rows)
        self.report_progress(len(batch.rows))

    def end(self, number: int, path: str | None, end: SlideEnd) -> None:
        """Starts to commit a slide's outputs, or records why it failed."""
        order = self._orders[number]
        slide = order.tiled.slide
        state = self._open(number)
        problem = _finish_writing(order, state, end)
        if problem:
            self.failures[slide.slide_id] = with_slide_uri(problem, path or slide.path, slide)
            state.close()
        else:
            self.wait_for_commits(leaving=_CONCURRENT_COMMITS - 1)
            self._commits.append(self._committers.submit(state.commit, end))
        del self._in_progress[number]
        self.report_progress(len(order.xy) - state.n_tiles)

    def wait_for_commits(self, leaving: int = 0) -> None:
        while len(self._commits) > leaving:
            self._commits.popleft().result()

    def report_progress(self, more_tiles: int = 0) -> None:
        self._tiles_done += more_tiles
        self._run.progress(self._stage, self._tiles_done, self._tiles_total)

    def close(self) -> None:
        for state in self._in_progress.values():
            state.close()

    def _open(self, number: int) -> _SlideInProgress:
        if number not in self._in_progress:
            state = _SlideInProgress()
            self._in_progress[number] = state
            for key, open_writer in self._orders[number].outputs.items():
                attempt = state.open_attempts.enter_context(self._run.store.attempt(self._stage, key))
                state.attempts.append(attempt)
                state.writers.append(state.open_writers.enter_context(open_writer(attempt.folder)))
        return self._in_progress[number]


def _finish_writing(order: ReadOrder, state: _SlideInProgress, end: SlideEnd) -> str | None:
    """Closes the writers of a slide that was read well. Otherwise returns the reason why it fails."""
    if problem := end.error or state.problem or why_unread(order.tiled.slide, end, len(order.xy)):
        return problem
    try:
        state.open_writers.close()
    except SlideFault as error:
        return str(error)
    return None


def why_unread(slide: PlannedSlide, end: SlideEnd, n_tiles: int) -> str | None:
    """Returns why a read of so many tiles counts as failed, if it does."""
    if end.error:
        return end.error
    if not is_unchanged(slide):
        return CHANGED
    if 2 * end.damaged > n_tiles:
        return f"unreadable: {end.damaged:,} of its {n_tiles:,} tiles are damaged"
    return None
