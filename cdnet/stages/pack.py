"""The pack step: the tiles that pre-training reads, decoded from the training slides once."""

from collections.abc import Sequence

import numpy as np

from cdnet import compute
from cdnet.artifacts import encoders
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_concurrently
from cdnet.slide_io.reading import Order, read_into
from cdnet.stages import tile
from cdnet.store.keys import digest

VERSION = 1
PRETRAIN_VERSION = 1
FILE = "pack.parquet"
_BATCH = 16


def pack(run: Run, shard: int = 0) -> None:
    if not run.plan.trains_encoder:
        return
    slides = run.shard(shard, "pack")
    mine, missing = members(tile.usable(run, slides)), pending(run, slides)
    failures: dict[str, str] = {}
    with compute.recording() as used:
        if missing:
            compute.note("devices", "cpu")
            failures = read_into(run, "pack", _orders(run, missing), _BATCH)
    work = tally(len(missing) - len(failures), len(mine) - len(missing), failed=len(failures))
    run.record("pack", TaskResult(work=work, failures=failures, compute=used), shard)


def pending(run: Run, slides: Sequence[PlannedSlide]) -> list[TiledSlide]:
    """Those of the slides that are still to be packed. None once the encoder exists, so packs may then be deleted."""
    everyone = members(tile.usable(run, run.plan.slides)) if run.plan.trains_encoder else []
    if not everyone or run.store.find("encoder", encoder_key(run, everyone)):
        return []
    ids = {slide.slide_id for slide in slides}
    return unpacked(run, [found for found in everyone if found.slide.slide_id in ids])


def unpacked(run: Run, tiled: Sequence[TiledSlide]) -> list[TiledSlide]:
    outputs = run.store.find_all("pack", [key(run, found) for found in tiled])
    return [found for found, output in zip(tiled, outputs, strict=True) if not output]


def members(usable: Sequence[TiledSlide]) -> list[TiledSlide]:
    return [found for found in usable if found.slide.pretrains]


def size(run: Run, tiled: TiledSlide) -> int:
    return min(tiled.n_tiles, run.settings.pretrain.tiles_per_slide or tiled.n_tiles)


def key(run: Run, tiled: TiledSlide) -> str:
    return digest(VERSION, tiled.identity, size(run, tiled), run.settings.pretrain.pack_quality)


def encoder_key(run: Run, packed: Sequence[TiledSlide]) -> str:
    """The key of the encoder trained on these slides' packs, which need not exist."""
    settings = run.settings.pretrain
    start = [encoders.published_key(settings.warm_start)] if settings.warm_start else []
    return digest(PRETRAIN_VERSION, sorted(key(run, found) for found in packed), settings.recipe(), *start)


def _orders(run: Run, missing: Sequence[TiledSlide]) -> list[Order]:
    from cdnet.pretrain.packs import PackWriter

    def order(tiled: TiledSlide) -> Order:
        slide, quality = tiled.slide, run.settings.pretrain.pack_quality
        rows = np.random.default_rng(int(slide.content, 16)).choice(tiled.n_tiles, size(run, tiled), replace=False)
        outputs = {key(run, tiled): lambda folder: PackWriter(folder / FILE, slide.slide_id, quality)}
        return Order(tiled, tiled.corners()[np.sort(rows)], outputs)

    return map_concurrently(order, missing)
