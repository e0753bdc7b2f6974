"""One pass over slides' pixels that makes outputs for each: the loop that packing and embedding share."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pyarrow.parquet as pq

from cdnet.config.tiling import ReadingSettings
from cdnet.geometry import TILE_PX
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.slide_io.devices import devices
from cdnet.slide_io.slide_cache import CHANGED, Copy, SlideCache, is_unchanged, renamed
from cdnet.slides.jobs import ReadJob, SlideEnd, TileBatch
from cdnet.store.outputs import Attempt

if TYPE_CHECKING:
    from torch import Tensor

    from cdnet.slides.stream import TileStreamer

_COMMITS = 4


class Writer(Protocol):
    def add(self, xy: np.ndarray, pixels: "Tensor") -> None: ...


class SlideFault(Exception):
    """Raised by a writer to fail the slide at hand and no other."""


@dataclass(frozen=True)
class Order:
    """Tiles of a slide, and for each output's key a way to open its writer in a folder."""

    tiled: TiledSlide
    xy: np.ndarray
    outputs: Mapping[str, Callable[[Path], AbstractContextManager[Writer]]]


@dataclass
class _Open:
    attempts: list[Attempt] = field(default_factory=list)
    writers: list[Writer] = field(default_factory=list)
    folders: ExitStack = field(default_factory=ExitStack)
    files: ExitStack = field(default_factory=ExitStack)
    tiles: int = 0
    fault: str | None = None

    def close(self) -> None:
        with self.folders, suppress(SlideFault):
            self.files.close()


def read_into(
    run: Run, stage: str, orders: Sequence[Order], batch_size: int, device: str = "cpu", px: int = TILE_PX
) -> dict[str, str]:
    """Commits each slide's outputs as soon as it ends. Returns why the others failed, by slide id."""
    cache = SlideCache(run.settings.storage, 1 if device == "cpu" else len(devices()))
    with (
        run.store.storage.filling(),
        ThreadPoolExecutor(_COMMITS) as committers,
        closing(_Pass(run, stage, orders, committers)) as reading,
        closing(cache.waves([order.tiled.slide for order in orders], reading.report_progress)) as waves,
        _streamer(run.settings.reading, batch_size, device) as streamer,
    ):
        for wave in waves:
            for copy in wave:
                if not copy.path:
                    reading.end(copy, SlideEnd(copy.number, 0, CHANGED, ""))
                    cache.release(copy.folder)
            copies = [copy for copy in wave if copy.path]
            jobs = [ReadJob(str(c.path), orders[c.number].xy, orders[c.number].tiled.facts["size"]) for c in copies]
            with closing(streamer.stream(jobs, px)) as stream:
                for item in stream:
                    copy = copies[item.job]
                    if isinstance(item, SlideEnd):
                        cache.release(copy.folder)
                        reading.end(copy, item)
                    else:
                        reading.add(copy.number, item)
        reading.await_commits(0)
    return reading.failures


def _streamer(reading: ReadingSettings, batch_size: int, device: str) -> AbstractContextManager["TileStreamer"]:
    if device == "cpu":
        return closing(_new_streamer(reading, batch_size, device))
    return nullcontext(_lasting_streamer(reading, batch_size, device))


def _new_streamer(reading: ReadingSettings, batch_size: int, device: str) -> "TileStreamer":
    from cdnet.slides.stream import TileStreamer

    return TileStreamer(reading, batch_size, device)


_lasting_streamer = functools.cache(_new_streamer)
"""A GPU's process keeps its decoders from turn to turn. They end with it, and it ends after any error."""


class _Pass:
    """The writers of the slides being read. Commits go on beside the reading, since an upload takes a while."""

    def __init__(self, run: Run, stage: str, orders: Sequence[Order], committers: Executor) -> None:
        self._run, self._stage, self._orders, self._committers = run, stage, orders, committers
        self._opened, self._commits = dict[int, _Open](), deque[Future[None]]()
        self._done, self._total = 0, sum(len(order.xy) for order in orders)
        self.failures: dict[str, str] = {}
        self.report_progress()

    def add(self, number: int, batch: TileBatch) -> None:
        if (state := self._open(number)).fault:
            return
        try:
            for writer in state.writers:
                writer.add(self._orders[number].xy[batch.rows], batch.pixels)
        except SlideFault as error:
            state.fault = str(error)
        state.tiles += len(batch.rows)
        self._advance(len(batch.rows))

    def end(self, copy: Copy, end: SlideEnd) -> None:
        order, state = self._orders[number := copy.number], self._open(number)
        slide = order.tiled.slide
        if fault := _finish(order, state, end):
            self.failures[slide.slide_id] = renamed(fault, copy.path or slide.path, slide)
            self._opened.pop(number).close()
        else:
            self.await_commits(_COMMITS - 1)
            self._commits.append(self._committers.submit(_commit, self._opened.pop(number), end))
        self._advance(len(order.xy) - state.tiles)

    def await_commits(self, but: int) -> None:
        while len(self._commits) > but:
            self._commits.popleft().result()

    def close(self) -> None:
        for state in self._opened.values():
            state.close()

    def _open(self, number: int) -> _Open:
        if number not in self._opened:
            self._opened[number] = state = _Open()
            for key, open_writer in self._orders[number].outputs.items():
                state.attempts.append(state.folders.enter_context(self._run.store.attempt(self._stage, key)))
                state.writers.append(state.files.enter_context(open_writer(state.attempts[-1].folder)))
        return self._opened[number]

    def _advance(self, tiles: int) -> None:
        self._done += tiles
        self.report_progress()

    def report_progress(self) -> None:
        self._run.progress(self._stage, self._done, self._total)


def _finish(order: Order, state: _Open, end: SlideEnd) -> str | None:
    if fault := end.error or state.fault:
        return fault
    if not is_unchanged(order.tiled.slide):
        return CHANGED
    if end.damaged > state.tiles:
        return f"unreadable: {end.damaged:,} of its {len(order.xy):,} tiles are damaged"
    try:
        state.files.close()
    except SlideFault as error:
        return str(error)
    return None


def _commit(state: _Open, end: SlideEnd) -> None:
    with closing(state):
        for attempt in state.attempts:
            rows = sum(pq.read_metadata(file).num_rows for file in attempt.folder.glob("*.parquet"))
            attempt.commit(n_tiles=state.tiles, n_damaged=end.damaged, reader=end.reader, rows=rows)
