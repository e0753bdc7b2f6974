"""The embed step: one Parquet file of features for each slide and encoder, from one read of the slide."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from cdnet.stages import tile
from cdnet.stages.encoders import Stored
from cdnet.stages.reading import Order, read_into
from cdnet.stages.run import Receipt, Run, tally
from cdnet.stages.tile import Tiled
from cdnet.store.keys import digest
from cdnet.store.outputs import Output

VERSION = 1
FILE = "features.parquet"
_CPU_BATCH, _GPU_BATCH = 8, 64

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


def _on_every_device(run: Run, jobs: Sequence[Job]) -> dict[str, str]:
    import torch

    devices = [f"cuda:{number}" for number in range(min(torch.cuda.device_count(), len(jobs)))] or ["cpu"]
    if len(devices) == 1:
        return _on_device(run, jobs, devices[0])
    with ThreadPoolExecutor(len(devices)) as pool:
        parts = pool.map(partial(_on_device, run), [jobs[at :: len(devices)] for at in range(len(devices))], devices)
        return {slide_id: reason for part in parts for slide_id, reason in part.items()}


def _on_device(run: Run, jobs: Sequence[Job], device: str) -> dict[str, str]:
    from cdnet.models.encoder import load_encoder
    from cdnet.stages.feature_file import FeatureWriter

    networks = {e: load_encoder(Path(e.uri)).to(device) for e in {e for _, todo in jobs for e in todo}}

    def writer(tiled: Tiled, encoder: Stored, folder: Path) -> FeatureWriter:
        return FeatureWriter(
            folder / FILE, tiled.slide.slide_id, tiled.facts["size"], networks[encoder], encoder.content
        )

    orders = [Order(t, t.corners(), {_key(t, e): partial(writer, t, e) for e in todo}) for t, todo in jobs]
    return read_into(run, "embed", orders, _CPU_BATCH if device == "cpu" else _GPU_BATCH, device)
