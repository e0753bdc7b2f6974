"""Decodes the training slides' tiles once, into the packs that pre-training reads."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from cdnet import compute
from cdnet.artifacts import packs, tile_index
from cdnet.config.pretrain import PretrainSettings
from cdnet.geometry import TileSpec
from cdnet.graph.costs import START_SECONDS, Cost, Forecast
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, ShardedStage
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_concurrently
from cdnet.slide_io.read_time import reading_core_seconds
from cdnet.slide_io.reading import ReadOrder, peak_scratch_bytes, read_into

_BATCH_SIZE = 16
_TILE_BYTES = 260e3
_ENCODE_CORE_SECONDS = 0.005


class PackStage(ShardedStage):
    resources = "cpu"
    # Packs are by far the largest outputs, and are of no use to a run that has its encoder.
    folders = {"pack": Folder("tiles for pre-training", keep="needed", has_keys_ahead=True)}
    unit = "tiles"

    def work_left(self, run: Run) -> dict[str, int]:
        settings = run.settings.pretrain
        missing = _missing(run, tile_index.usable(run, run.plan.slides))
        return {tiled.slide_id: packs.n_tiles(settings, tiled) * tiled.facts["size"] ** 2 for tiled in missing}

    def process(self, run: Run, slides: Sequence[PlannedSlide]) -> TaskResult:
        usable = tile_index.usable(run, run.plan.slides)
        ids = {slide.slide_id for slide in slides}
        total = sum(tiled.slide_id in ids for tiled in packs.training_slides(usable))
        missing = [tiled for tiled in _missing(run, usable) if tiled.slide_id in ids]
        failures: dict[str, str] = {}
        if missing:
            _check_warm_starts(run)
            compute.note("devices", "cpu")
            orders = map_concurrently(partial(_order, run.settings.pretrain), missing)
            failures = read_into(run, "pack", orders, _BATCH_SIZE)
        work = tally(len(missing) - len(failures), total - len(missing), failed=len(failures))
        return TaskResult(work=work, failures=failures)

    def estimate(self, run: Run, forecast: Forecast) -> Cost:
        missing = _missing(run, forecast.slides)
        work = tally(len(missing), len(packs.training_slides(forecast.slides)) - len(missing))
        if not missing:
            return Cost(work)
        sizes = [packs.n_tiles(run.settings.pretrain, tiled) for tiled in missing]
        per_tile = reading_core_seconds(run, missing, TileSpec()) / sum(tiled.n_tiles for tiled in missing)
        seconds = sum(sizes) * (per_tile + _ENCODE_CORE_SECONDS) / forecast.cores / run.plan.shards
        scratch = peak_scratch_bytes(run, missing, max(sizes) * _TILE_BYTES)
        return Cost(work, START_SECONDS + seconds, sum(sizes) * _TILE_BYTES, scratch, missing)

    def keys(self, run: Run, encoders: Collection[str]) -> set[str]:
        if run.recorded("pretrain"):
            return set()
        slides = packs.training_slides(tile_index.stored(run, run.plan.slides))
        return {f"pack/{packs.key(run.settings.pretrain, tiled)}" for tiled in slides}


STAGE = PackStage()


def _missing(run: Run, usable: Sequence[TiledSlide]) -> list[TiledSlide]:
    """Returns the slides that are still to be packed. There are none once the encoders exist, so packs may then go."""
    if all(packs.trained_encoders(run, usable).values()):
        return []
    slides = packs.training_slides(usable)
    outputs = run.store.find_all("pack", [packs.key(run.settings.pretrain, tiled) for tiled in slides])
    return [tiled for tiled, output in zip(slides, outputs, strict=True) if not output]


def _order(settings: PretrainSettings, tiled: TiledSlide) -> ReadOrder:
    from cdnet.pretrain.packs import PackWriter

    def open_writer(folder: Path) -> PackWriter:
        return PackWriter(folder / packs.FILE, tiled.slide_id, settings.pack_quality)

    rng = np.random.default_rng(int(tiled.slide.content, 16))
    rows = rng.choice(tiled.n_tiles, packs.n_tiles(settings, tiled), replace=False)
    return ReadOrder(
        tiled, tiled.corners()[np.sort(rows)], {packs.key(settings, tiled): open_writer}, tiled.facts["size"]
    )


def _check_warm_starts(run: Run) -> None:
    """Refuses published weights that do not fit the network before the packing, which may take hours."""
    for settings in run.plan.pretrainings.values():
        if settings.warm_start:
            from cdnet.models.warm_start import check_warm_start

            check_warm_start(settings)
