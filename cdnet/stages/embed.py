"""Stores a Parquet file of features for each slide and encoder, from one read of the slide."""

from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cdnet.artifacts import encoders, packs, tile_index
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.grids import row_layouts
from cdnet.config.layout import PatchLayout, smallest_tile, tile_spec
from cdnet.config.tiling import TilingSettings
from cdnet.geometry import IMAGE_PX, TileSpec
from cdnet.graph.costs import READ_CORE_SECONDS, START_SECONDS, Cost, Forecast
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, ShardedStage
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_concurrently
from cdnet.slide_io import devices
from cdnet.slide_io.reading import ReadOrder, read_into
from cdnet.slides.placement import Placement, TooManyPatches
from cdnet.stages import fuse, pretrain, resolve_encoder
from cdnet.store.keys import digest
from cdnet.store.outputs import Output

VERSION = 4
FILE = "features.parquet"

# These are rough figures for one image of 224 px or one vector, on an H100 or a recent x86 core.
_GPU_SECONDS = 1 / 8000
_CORE_SECONDS = {"tiny": 0.02, "small": 0.15, "medium": 0.24}
_VECTOR_BYTES = 1.6e3


class EmbedJob(NamedTuple):
    tiled: TiledSlide
    encoders: list[StoredEncoder]


class RowForecast(NamedTuple):
    """What is left to do for one encoder."""

    networks: list[PatchLayout]
    spec: TileSpec
    missing: list[TiledSlide]

    def n_patches(self, slides: Sequence[TiledSlide]) -> int:
        return sum(tiled.n_patches(self.spec) for tiled in slides)


class EmbedStage(ShardedStage):
    resources = "gpu"
    folders = {"embed": Folder("features", has_keys_ahead=True)}
    unit = "tiles"
    also_unedited = True

    def work_left(self, run: Run) -> dict[str, int]:
        jobs = _unfinished(run, _jobs(run, run.plan.slides))
        return {tiled.slide_id: tiled.n_tiles * tiled.facts["size"] ** 2 for tiled, _ in jobs}

    def process(self, run: Run, slides: Sequence[PlannedSlide]) -> TaskResult:
        every = _jobs(run, slides)
        jobs = _unfinished(run, every)
        failures: dict[str, str] = {}
        if jobs:
            failures = devices.on_every_device(run, "embed", _embed, jobs, [job.tiled.n_tiles for job in jobs])
        computed = sum(len(job.encoders) for job in jobs if job.tiled.slide_id not in failures)
        cached = sum(len(job.encoders) for job in every) - sum(len(job.encoders) for job in jobs)
        return TaskResult(work=tally(computed, cached, failed=len(failures)), failures=failures)

    def estimate(self, run: Run, forecast: Forecast) -> Cost:
        rows = forecast_rows(run, forecast.slides)
        files = sum(len(row.missing) for row in rows)
        work = tally(files, len(rows) * len(forecast.slides) - files)
        if not files:
            return Cost(work)
        images = vectors = 0.0
        for row in rows:
            for network in row.networks:
                patches = row.n_patches(row.missing)
                span = network.span(row.spec, run.settings.tiling.patch_px)
                images += patches / span**2 * (network.input_px / IMAGE_PX) ** 2
                vectors += patches * (2 if network.regions > 1 else 1)  # Such a vector is twice as wide.
        reads = list({tiled.slide_id: tiled for row in rows for tiled in row.missing}.values())
        reading = sum(tiled.n_tiles for tiled in reads) * READ_CORE_SECONDS / forecast.cores
        per_image = _GPU_SECONDS if forecast.gpus else _CORE_SECONDS[run.settings.pretrain.size] / forecast.cores
        seconds = (reading + images * per_image) / run.plan.shards
        return Cost(work, START_SECONDS + seconds, vectors * _VECTOR_BYTES, reads)

    def keys(self, run: Run, encoders: Collection[str]) -> set[str]:
        """Which encoder a run will use may be unknown yet, so this names the features of all of them."""
        slides = tile_index.stored(run, run.plan.slides)
        return {f"embed/{key(run, tiled, encoder)}" for tiled in slides for encoder in encoders}


STAGE = EmbedStage()


def key(run: Run, tiled: TiledSlide, encoder_digest: str) -> str:
    # The slide's own scale is in its tiles' size, whether or not it came from `tiling.mpp`.
    settings = run.settings.tiling.model_dump(include={"min_tissue", "max_ink", *TilingSettings.READ_TIME})
    return digest(VERSION, tiled.identity, tiled.facts["patches"], tiled.facts["mask"], settings, encoder_digest)


def spec_of(run: Run, encoder: StoredEncoder) -> TileSpec:
    return tile_spec(encoders.layouts(encoder.uri), run.settings.tiling)


def find_all(run: Run, slides: Sequence[TiledSlide], encoder: StoredEncoder) -> list[Output | None]:
    return run.store.find_all("embed", [key(run, tiled, encoder.content) for tiled in slides])


def encoders_of(run: Run) -> list[StoredEncoder]:
    """Returns the encoders to embed with. They are the output of the last stage that provides any."""
    providers = (fuse.STAGE, pretrain.STAGE, resolve_encoder.STAGE)
    last = next(stage for stage in providers if stage.name in run.plan.stages)
    return [StoredEncoder(**fields) for fields in last.output(run)["encoders"]]


def forecast_rows(run: Run, slides: Sequence[TiledSlide]) -> list[RowForecast]:
    """Returns what is left for each encoder. One that is yet to be trained, fetched or joined needs every slide."""
    to_train = run.plan.pretrainings
    trained = {name: output.uri() for name, output in packs.trained_encoders(run, slides).items() if output}
    rows = []
    for parts in run.plan.encoder_rows:
        can_exist = all(part in trained for part in parts if part in to_train)
        encoder = encoders.find(run, encoders.row_name(parts, trained)) if can_exist else None
        outputs = find_all(run, slides, encoder) if encoder else [None] * len(slides)
        missing = [tiled for tiled, output in zip(slides, outputs, strict=True) if not output]
        networks = row_layouts(run, parts)
        rows.append(RowForecast(networks, tile_spec(networks, run.settings.tiling), missing))
    return rows


def _jobs(run: Run, slides: Sequence[PlannedSlide]) -> list[EmbedJob]:
    stored = encoders_of(run)
    return [EmbedJob(tiled, stored) for tiled in tile_index.usable(run, slides)]


def _unfinished(run: Run, jobs: Sequence[EmbedJob]) -> list[EmbedJob]:
    """Returns the jobs without the features that are in the store."""
    keys = [key(run, job.tiled, encoder.content) for job in jobs for encoder in job.encoders]
    found = dict(zip(keys, run.store.find_all("embed", keys), strict=True))
    left = []
    for tiled, wanted in jobs:
        if missing := [encoder for encoder in wanted if not found[key(run, tiled, encoder.content)]]:
            left.append(EmbedJob(tiled, missing))
    return left


def _embed(run: Run, jobs: Sequence[EmbedJob], device: str) -> dict[str, str]:
    """Does the jobs on one device. All the encoders share one download, and those with the same tiles one read."""
    from cdnet.artifacts.embedder import Embedder
    from cdnet.artifacts.feature_file import FeatureWriter
    from cdnet.slides.levels import level_rule

    def open_writer(tiled: TiledSlide, encoder: StoredEncoder, placement: Placement, folder: Path) -> FeatureWriter:
        return FeatureWriter(folder / FILE, tiled, specs[encoder], placement, encoder, embedder, tiling.min_focus)

    def order(job: EmbedJob) -> ReadOrder | None:
        tiled = job.tiled
        writers = {}
        parts = []
        for encoder in job.encoders:
            try:
                placement = tiled.placement(specs[encoder], tiling)
            except TooManyPatches as error:
                failures[tiled.slide_id] = str(error)
                return None
            writers[key(run, tiled, encoder.content)] = partial(open_writer, tiled, encoder, placement)
            parts.append(placement.parts() if sees_single_patches[encoder] else None)
        levels = level_rule(specs[encoder], tiled.mask(), tiled.facts["mpp"], tiled.facts["bounds"][:2])
        return ReadOrder(tiled, placement.xy, writers, placement.size, levels, _union(parts), specs[encoder].px)

    tiling = run.settings.tiling
    specs = {encoder: spec_of(run, encoder) for encoder in dict.fromkeys(one for job in jobs for one in job.encoders)}
    sees_single_patches = {one: smallest_tile(encoders.layouts(one.uri), tiling).grid == 1 for one in specs}
    failures: dict[str, str] = {}
    reads = list(dict.fromkeys(spec.without_patches() for spec in specs.values()))
    by_read = [
        EmbedJob(tiled, [one for one in wanted if specs[one].without_patches() == read])
        for tiled, wanted in jobs
        for read in reads
    ]
    with closing(Embedder(device, tiling.patch_px)) as embedder:
        # After a crash, the same jobs come again, and some are done.
        orders = list(filter(None, map_concurrently(order, _unfinished(run, by_read))))
        failures |= read_into(run, "embed", orders, min(map(embedder.batch_size, reads), default=1), device)
    return failures


def _union(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Returns the part of each tile that any of several encoders needs. None stands for whole tiles."""
    boxes = [part for part in parts if part is not None]
    if len(boxes) < len(parts):
        return None
    return np.hstack([np.min(boxes, axis=0)[:, :2], np.max(boxes, axis=0)[:, 2:]])
