"""The embed step: one Parquet file of features for each slide and encoder, from one read of the slide."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from cdnet.errors import Refusal
from cdnet.parallel import usable_cores
from cdnet.slides.workers import TaskFailed, Workers
from cdnet.stages import tile
from cdnet.stages.encoders import Stored
from cdnet.stages.reading import Order, read_into
from cdnet.stages.run import Plan, Receipt, Run, tally
from cdnet.stages.tile import Tiled
from cdnet.store.keys import digest
from cdnet.store.outputs import Output

if TYPE_CHECKING:
    from cdnet.models.encoder import Encoder
    from cdnet.stages.feature_file import FeatureWriter

VERSION = 1
FILE = "features.parquet"
_CPU_BATCH, _GPU_BATCH = 8, 256
_SLIDES_A_TURN, _TURN_SECONDS = 16, 86_400

Job = tuple[Tiled, list[Stored]]


def embed(run: Run, shard: int = 0) -> None:
    encoders, usable = encoders_of(run), tile.usable(run, run.shard(shard), "pack")
    jobs = [(tiled, todo) for tiled in usable if (todo := [e for e in encoders if not find(run, tiled, e)])]
    failures = _on_every_device(run, jobs) if jobs else {}
    computed = sum(len(todo) for tiled, todo in jobs if tiled.slide.slide_id not in failures)
    cached = len(usable) * len(encoders) - sum(len(todo) for _, todo in jobs)
    run.record("embed", Receipt(work=tally(computed, cached, failed=len(failures)), failures=failures), shard)


def encoders_of(run: Run) -> list[Stored]:
    return [Stored(**fields) for fields in run.receipts("pretrain", required=True)[0].results["encoders"]]


def find(run: Run, tiled: Tiled, encoder: Stored) -> Output | None:
    return run.store.find("embed", _key(tiled, encoder))


def _key(tiled: Tiled, encoder: Stored) -> str:
    return digest(VERSION, tiled.identity, encoder.content)


def _devices() -> list[str]:
    import torch

    return [f"cuda:{number}" for number in range(torch.cuda.device_count())] or ["cpu"]


def _on_every_device(run: Run, jobs: Sequence[Job]) -> dict[str, str]:
    """Each device takes the next few slides when it is free. It has a process, as compiling is not thread-safe."""
    if len(devices := _devices()[: len(jobs)]) == 1:
        return _on_device(run, jobs, devices[0])
    reading = run.settings.reading
    reading = reading.model_copy(update={"workers": max(1, (reading.workers or usable_cores()) // len(devices))})
    plan = run.plan.model_copy(update={"slides": [], "settings": run.settings.model_copy(update={"reading": reading})})
    size = min(_SLIDES_A_TURN, len(jobs) // len(devices))
    turns, failures, done = deque(jobs[at : at + size] for at in range(0, len(jobs), size)), {}, list[int]()

    def serve(device: str) -> None:
        with Workers(1, _TURN_SECONDS) as process, suppress(IndexError):
            while turn := turns.popleft():
                try:
                    failures.update(process.call(_in_worker, plan, turn, device))
                except TaskFailed as error:
                    turns.clear()
                    raise Refusal(f"Embedding stopped on {device}: {error}") from None
                done.extend(tiled.n_tiles for tiled, _ in turn)
                run.progress("embed", sum(done), sum(tiled.n_tiles for tiled, _ in jobs))

    with ThreadPoolExecutor(len(devices)) as pool:
        list(pool.map(serve, devices))
    return failures


def _in_worker(plan: Plan, jobs: Sequence[Job], device: str) -> dict[str, str]:
    return _on_device(Run(plan, lambda _: None), jobs, device)


def _on_device(run: Run, jobs: Sequence[Job], device: str) -> dict[str, str]:
    def writer(tiled: Tiled, encoder: Stored, folder: Path) -> "FeatureWriter":
        from cdnet.stages.feature_file import FeatureWriter

        network = _network(encoder, device)
        return FeatureWriter(folder / FILE, tiled.slide.slide_id, tiled.facts["size"], network, encoder.content)

    orders = [Order(t, t.corners(), {_key(t, e): partial(writer, t, e) for e in todo}) for t, todo in jobs]
    return read_into(run, "embed", orders, _CPU_BATCH if device == "cpu" else _GPU_BATCH, device)


@cache
def _network(encoder: Stored, device: str) -> "Encoder":
    """Kept from turn to turn, with all that has been compiled for it."""
    import torch

    from cdnet.models.encoder import load_encoder

    if device != "cpu":
        torch.cuda.set_device(device)
    return load_encoder(Path(encoder.uri)).to(device)
