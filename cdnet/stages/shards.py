"""Which shards of a step have work to do."""

from cdnet.stages import embed, pack, tile
from cdnet.stages.run import Run
from cdnet.stages.slide_cache import size_of


def busy(run: Run, step: str) -> list[int]:
    """The shards that need a task. The others have nothing to compute, and are finished here."""
    work, carry_out = _STEPS[step]
    left, numbers = work(run), []
    for number in range(run.plan.shards):
        if any(slide.slide_id in left for slide in run.shard(number)):
            numbers.append(number)
        else:
            carry_out(run, number)
    return numbers


def _bytes_to_tile(run: Run) -> dict[str, int]:
    return {s.slide_id: size_of(s) for s in tile.pending(run, run.plan.slides) if not s.unreadable}


def _bytes_to_pack(run: Run) -> dict[str, int]:
    missing = pack.pending(run, run.plan.slides)
    return {t.slide.slide_id: size_of(t.slide) * pack.size(run, t) // t.n_tiles for t in missing}


def _bytes_to_embed(run: Run) -> dict[str, int]:
    return {t.slide.slide_id: size_of(t.slide) for t in embed.pending(run, run.plan.slides)}


_STEPS = {
    "tile": (_bytes_to_tile, tile.tile),
    "pack": (_bytes_to_pack, pack.pack),
    "embed": (_bytes_to_embed, embed.embed),
}
