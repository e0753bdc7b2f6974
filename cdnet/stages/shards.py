"""Which shards of a step have work to do."""

from collections.abc import Sequence

from cdnet.stages import embed, pack, tile
from cdnet.stages.run import Run, Slide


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
    done = {found.slide.slide_id for found in tile.stored(run, run.plan.slides)}
    return {s.slide_id: _size(s) for s in run.plan.slides if s.slide_id not in done and not s.unreadable}


def _bytes_to_pack(run: Run) -> dict[str, int]:
    members = pack.members(tile.usable(run, run.plan.slides)) if run.plan.trains_encoder else []
    if not members or run.store.find("encoder", pack.encoder_key(run, members)):
        return {}
    missing: Sequence[tile.Tiled] = [t for t in members if not run.store.find("pack", pack.key(run, t))]
    return {t.slide.slide_id: _size(t.slide) * pack.size(run, t) // t.n_tiles for t in missing}


def _bytes_to_embed(run: Run) -> dict[str, int]:
    encoders, usable = embed.encoders_of(run), tile.usable(run, run.plan.slides, "pack")
    return {t.slide.slide_id: _size(t.slide) for t in usable if not all(embed.find(run, t, e) for e in encoders)}


def _size(slide: Slide) -> int:
    return sum(size for size, _ in slide.stamps.values())


_STEPS = {
    "tile": (_bytes_to_tile, tile.tile),
    "pack": (_bytes_to_pack, pack.pack),
    "embed": (_bytes_to_embed, embed.embed),
}
