"""Shares what is left of a step's work among its shards."""

import heapq
from collections.abc import Mapping

from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.slide_io.slide_cache import size_of
from cdnet.stages import embed, pack, tile

_FEW_TO_TILE = 8
"""Tiled in less time than a GPU node takes to start. Slides that always fail are left in every run."""


def busy(run: Run, step: str) -> list[int]:
    """Deals the slides, and gives the shards that need a task. The others are finished here."""
    measure, carry_out = _STEPS[step]
    left, numbers = measure(run), []
    work = {slide.slide_id: left.get(slide.slide_id, 0) for slide in run.plan.slides}
    run.record(f"{step}-deal", TaskResult(results={"shards": deal(work, run.plan.shards)}))
    is_little = step == "tile" and run.plan.gpus and len(left) <= _FEW_TO_TILE
    for number in range(run.plan.shards):
        if not is_little and any(slide.slide_id in left for slide in run.shard(number, step)):
            numbers.append(number)
        else:
            carry_out(run, number)
    return numbers


def deal(work: Mapping[str, int], shards: int) -> list[list[str]]:
    """Each in turn, the largest first, goes to the shard that has least."""
    hands, loads = [list[str]() for _ in range(shards)], [(0, number) for number in range(shards)]
    for name in sorted(work, key=work.__getitem__, reverse=True):
        load, number = loads[0]
        hands[number].append(name)
        heapq.heapreplace(loads, (load + work[name], number))
    return hands


def _bytes_to_tile(run: Run) -> dict[str, int]:
    return {s.slide_id: size_of(s) for s in tile.pending(run, run.plan.slides) if not s.unreadable}


def _pixels_to_pack(run: Run) -> dict[str, int]:
    return {t.slide.slide_id: pack.size(run, t) * t.facts["size"] ** 2 for t in pack.pending(run, run.plan.slides)}


def _pixels_to_embed(run: Run) -> dict[str, int]:
    return {t.slide.slide_id: t.n_tiles * t.facts["size"] ** 2 for t in embed.pending(run, run.plan.slides)}


_STEPS = {
    "tile": (_bytes_to_tile, tile.tile),
    "pack": (_pixels_to_pack, pack.pack),
    "embed": (_pixels_to_embed, embed.embed),
}
