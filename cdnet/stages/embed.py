"""The embed step: one Parquet file of features for each slide and encoder, from one read of the slide."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from cdnet import compute
from cdnet.artifacts.encoders import StoredEncoder, tile_px
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_concurrently
from cdnet.slide_io import devices
from cdnet.slide_io.reading import Order, read_into
from cdnet.stages import tile
from cdnet.store.keys import digest
from cdnet.store.outputs import Output

VERSION = 2
FILE = "features.parquet"

Job = tuple[TiledSlide, list[StoredEncoder]]


def embed(run: Run, shard: int = 0) -> None:
    encoders, usable = encoders_of(run), tile.usable(run, run.shard(shard, "embed"), "pack")
    jobs = _left(run, [(tiled, encoders) for tiled in usable])
    sizes = [tiled.n_tiles for tiled, _ in jobs]
    with compute.recording() as used:
        failures = devices.on_every_device(run, "embed", _on_device, jobs, sizes) if jobs else {}
    computed = sum(len(todo) for tiled, todo in jobs if tiled.slide.slide_id not in failures)
    cached = len(usable) * len(encoders) - sum(len(todo) for _, todo in jobs)
    work = tally(computed, cached, failed=len(failures))
    run.record("embed", TaskResult(work=work, failures=failures, compute=used), shard)


def pending(run: Run, slides: Sequence[PlannedSlide]) -> list[TiledSlide]:
    """Those of the slides that lack the features of any of the run's encoders."""
    encoders = encoders_of(run)
    return [tiled for tiled, _ in _left(run, [(tiled, encoders) for tiled in tile.usable(run, slides, "pack")])]


def encoders_of(run: Run) -> list[StoredEncoder]:
    return [StoredEncoder(**fields) for fields in run.receipts("pretrain", required=True)[0].results["encoders"]]


def find_all(run: Run, tiled: Sequence[TiledSlide], encoder: StoredEncoder) -> list[Output | None]:
    return run.store.find_all("embed", [key(found, encoder) for found in tiled])


def key(tiled: TiledSlide, encoder: StoredEncoder) -> str:
    return digest(VERSION, tiled.identity, tiled.facts["patches"], encoder.content)


def _left(run: Run, jobs: Sequence[Job]) -> list[Job]:
    """The jobs, less what is in the store."""
    keys = [key(tiled, encoder) for tiled, encoders in jobs for encoder in encoders]
    found = dict(zip(keys, run.store.find_all("embed", keys), strict=True))
    return [(tiled, todo) for tiled, encoders in jobs if (todo := [e for e in encoders if not found[key(tiled, e)]])]


def _on_device(run: Run, jobs: Sequence[Job], device: str) -> dict[str, str]:
    """Encoders that take their tiles at the same size share one read."""
    from cdnet.artifacts.embedder import Embedder
    from cdnet.artifacts.feature_file import FeatureWriter

    def order(job: Job) -> Order:
        tiled, todo = job

        def writer(encoder: StoredEncoder, folder: Path) -> FeatureWriter:
            return FeatureWriter(folder / FILE, tiled, encoder, embedder)

        return Order(tiled, tiled.corners(), {key(tiled, encoder): partial(writer, encoder) for encoder in todo})

    sides = {encoder: tile_px(encoder.uri) for encoder in {encoder for _, todo in jobs for encoder in todo}}
    failures: dict[str, str] = {}
    with closing(Embedder(device)) as embedder:
        for px in sorted(set(sides.values())):
            some = [(tiled, [encoder for encoder in todo if sides[encoder] == px]) for tiled, todo in jobs]
            orders = map_concurrently(order, _left(run, some))  # after a crash, the same jobs come again
            failures |= read_into(run, "embed", orders, embedder.batch_size, device, px)
    return failures
