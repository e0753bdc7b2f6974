"""Stores a Parquet file of features for each slide and encoder, from one read of the slide."""

import math
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cdnet.artifacts import encoders, packs, tile_index
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.config.encoders import PatchLayout
from cdnet.config.pretrain import REGIONS
from cdnet.graph.costs import READ_CORE_SECONDS, START_SECONDS, Cost, Forecast
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, ShardedStage
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_concurrently
from cdnet.slide_io import devices
from cdnet.slide_io.reading import ReadOrder, read_into
from cdnet.stages import fuse, pretrain, resolve_encoder
from cdnet.store.keys import digest
from cdnet.store.outputs import Output

VERSION = 2
FILE = "features.parquet"

# These are rough figures for one image or one vector, on an H100 or a recent x86 core.
_GPU_SECONDS = 1 / 8000
_CORE_SECONDS = {"tiny": 0.02, "small": 0.15, "medium": 0.24}
_VECTOR_BYTES = 1.6e3


class EmbedJob(NamedTuple):
    tiled: TiledSlide
    encoders: list[StoredEncoder]


class RowForecast(NamedTuple):
    """What is left to do for one encoder."""

    networks: list[PatchLayout]
    missing: list[TiledSlide]

    def n_patches(self, slides: Sequence[TiledSlide]) -> int:
        grid = math.isqrt(max(network.rows for network in self.networks))
        return sum(tiled.n_patches(grid) for tiled in slides)


class EmbedStage(ShardedStage):
    resources = "gpu"
    folders = {"embed": Folder("features", has_keys_ahead=True)}
    unit = "tiles"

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
        images = vectors = 0
        for row in rows:
            for network in row.networks:
                images += network.grid**2 * sum(tiled.n_tiles for tiled in row.missing)
                vectors += row.n_patches(row.missing) * (2 if network.kind in REGIONS else 1)  # It is twice as wide.
        reads = list({tiled.slide_id: tiled for row in rows for tiled in row.missing}.values())
        reading = sum(tiled.n_tiles for tiled in reads) * READ_CORE_SECONDS / forecast.cores
        per_image = _GPU_SECONDS if forecast.gpus else _CORE_SECONDS[run.settings.pretrain.size] / forecast.cores
        seconds = (reading + images * per_image) / run.plan.shards
        return Cost(work, START_SECONDS + seconds, vectors * _VECTOR_BYTES, reads)

    def keys(self, run: Run, encoders: Collection[str]) -> set[str]:
        """Which encoder a run will use may be unknown yet, so this names the features of all of them."""
        slides = tile_index.stored(run, run.plan.slides)
        return {f"embed/{key(tiled, encoder)}" for tiled in slides for encoder in encoders}


STAGE = EmbedStage()


def key(tiled: TiledSlide, encoder_digest: str) -> str:
    return digest(VERSION, tiled.identity, tiled.facts["patches"], encoder_digest)


def find_all(run: Run, slides: Sequence[TiledSlide], encoder: StoredEncoder) -> list[Output | None]:
    return run.store.find_all("embed", [key(tiled, encoder.content) for tiled in slides])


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
        networks = []
        for part in parts:
            settings = to_train.get(part)
            networks += [PatchLayout(settings.grid, settings.kind)] if settings else encoders.layouts(part)
        can_exist = all(part in trained for part in parts if part in to_train)
        encoder = encoders.find(run, encoders.row_name(parts, trained)) if can_exist else None
        outputs = find_all(run, slides, encoder) if encoder else [None] * len(slides)
        rows.append(RowForecast(networks, [tiled for tiled, output in zip(slides, outputs, strict=True) if not output]))
    return rows


def _jobs(run: Run, slides: Sequence[PlannedSlide]) -> list[EmbedJob]:
    stored = encoders_of(run)
    return [EmbedJob(tiled, stored) for tiled in tile_index.usable(run, slides)]


def _unfinished(run: Run, jobs: Sequence[EmbedJob]) -> list[EmbedJob]:
    """Returns the jobs without the features that are in the store."""
    keys = [key(job.tiled, encoder.content) for job in jobs for encoder in job.encoders]
    found = dict(zip(keys, run.store.find_all("embed", keys), strict=True))
    left = []
    for tiled, wanted in jobs:
        if missing := [encoder for encoder in wanted if not found[key(tiled, encoder.content)]]:
            left.append(EmbedJob(tiled, missing))
    return left


def _embed(run: Run, jobs: Sequence[EmbedJob], device: str) -> dict[str, str]:
    """Does the jobs on one device. Encoders that take their tiles at the same size share one read."""
    from cdnet.artifacts.embedder import Embedder
    from cdnet.artifacts.feature_file import FeatureWriter

    def open_writer(tiled: TiledSlide, encoder: StoredEncoder, folder: Path) -> FeatureWriter:
        return FeatureWriter(folder / FILE, tiled, encoder, embedder)

    def order(job: EmbedJob) -> ReadOrder:
        writers = {key(job.tiled, one.content): partial(open_writer, job.tiled, one) for one in job.encoders}
        return ReadOrder(job.tiled, job.tiled.corners(), writers)

    used = {encoder for job in jobs for encoder in job.encoders}
    tile_px = {encoder: encoders.tile_px(encoder.uri) for encoder in used}
    failures: dict[str, str] = {}
    with closing(Embedder(device)) as embedder:
        for px in sorted(set(tile_px.values())):
            at_this_size = [EmbedJob(tiled, [one for one in wanted if tile_px[one] == px]) for tiled, wanted in jobs]
            # After a crash, the same jobs come again, and some are done.
            orders = map_concurrently(order, _unfinished(run, at_this_size))
            failures |= read_into(run, "embed", orders, embedder.batch_size, device, px)
    return failures
