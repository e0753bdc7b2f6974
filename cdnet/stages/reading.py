"""One pass over slides' pixels that makes outputs for each: the loop that packing and embedding share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from cdnet.slides.jobs import ReadJob, SlideEnd
from cdnet.stages.run import Run
from cdnet.stages.tile import CHANGED, Tiled
from cdnet.store.outputs import Attempt

if TYPE_CHECKING:
    from torch import Tensor


class Writer(Protocol):
    def add(self, xy: np.ndarray, pixels: "Tensor") -> None: ...


class SlideFault(Exception):
    """Raised by a writer to fail the slide at hand and no other."""


@dataclass(frozen=True)
class Order:
    """Tiles of a slide, and for each output's key a way to open its writer in a folder."""

    tiled: Tiled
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


def read_into(run: Run, stage: str, orders: Sequence[Order], batch_size: int, device: str = "cpu") -> dict[str, str]:
    """Commits each slide's outputs as soon as it ends. Returns why the others failed, by slide id."""
    from cdnet.slides.stream import stream_tiles

    jobs = [ReadJob(order.tiled.slide.path, order.xy, order.tiled.facts["size"]) for order in orders]
    failures, opened, done, total = {}, dict[int, _Open](), 0, sum(len(job.xy) for job in jobs)
    run.progress(stage, 0, total)
    try:
        with closing(stream_tiles(jobs, run.settings.reading, batch_size, device)) as stream:
            for item in stream:
                order = orders[item.job]
                if item.job not in opened:
                    opened[item.job] = state = _Open()
                    for key, open_writer in order.outputs.items():
                        state.attempts.append(state.folders.enter_context(run.store.attempt(stage, key)))
                        state.writers.append(state.files.enter_context(open_writer(state.attempts[-1].folder)))
                state = opened[item.job]
                if isinstance(item, SlideEnd):
                    if fault := _finish(order, state, item):
                        failures[order.tiled.slide.slide_id] = fault
                    opened.pop(item.job).close()
                    done += len(order.xy) - state.tiles
                elif not state.fault:
                    try:
                        for writer in state.writers:
                            writer.add(order.xy[item.rows], item.pixels)
                    except SlideFault as error:
                        state.fault = str(error)
                    state.tiles, done = state.tiles + len(item.rows), done + len(item.rows)
                run.progress(stage, done, total)
    finally:
        for state in opened.values():
            state.close()
    return failures


def _finish(order: Order, state: _Open, end: SlideEnd) -> str | None:
    if fault := end.error or state.fault:
        return fault
    if not order.tiled.slide.is_unchanged():
        return CHANGED
    if end.damaged > state.tiles:
        return f"unreadable: {end.damaged:,} of its {len(order.xy):,} tiles are damaged"
    try:
        state.files.close()
    except SlideFault as error:
        return str(error)
    for attempt in state.attempts:
        attempt.commit(n_tiles=state.tiles, n_damaged=end.damaged, reader=end.reader)
    return None
