"""Tiles a second from slide files to feature files, beside a loop of OpenSlide workers and the reference model."""

import math
import time
from pathlib import Path

from benchmarks.baseline_loop import feature_batches, has_shared_memory
from benchmarks.embedding import embed_anew, tiled_run
from benchmarks.encoder import encoder_and_reference
from benchmarks.gpu import slides
from benchmarks.gpu.decoders import JOINED, NVTIFF, expect_decoder
from benchmarks.gpu.results import Row
from benchmarks.gpu.worker import Context
from benchmarks.gpu.workloads import WORKERS
from benchmarks.rates import reference_precision, release_memory
from benchmarks.reference import ReferenceCDNet
from cdnet import compute
from cdnet.artifacts import tile_index
from cdnet.config.settings import load_settings
from cdnet.graph.run import Run
from cdnet.models.folder import save_encoder
from cdnet.slides.jobs import ReadJob
from cdnet.stages import embed


def measure_jpeg(context: Context) -> None:
    _measure(context, slides.JPEG, must=12)


def measure_jpeg2000(context: Context) -> None:
    _measure(context, slides.JPEG2000_256, must=3)


def _measure(context: Context, kind: slides.Format, must: float) -> None:
    workload, folder = context.workload, context.folder
    encoder, reference = encoder_and_reference(workload.network)
    save_encoder(encoder.cpu(), folder / "encoder")
    baseline = f"{WORKERS} OpenSlide workers and the reference model, {reference_precision()}"
    row = Row(f"Slide to features, {kind}", "tiles/s", baseline, context.target(must))

    job = slides.write_slide(folder / "baseline.svs", kind, workload.tiles_across)
    row.baseline_rate = _baseline_rate(reference, job, workload.seconds)
    row.details = {"baseline_uses_shared_memory": has_shared_memory(WORKERS)}
    context.save_row(row)
    release_memory()  # The embed step has a process of its own on a GPU.

    # A faster machine gets more slides: enough for twice the usual time, if cdnet just meets its target.
    tiles = 2 * workload.seconds * must * row.baseline_rate
    timed_slides = max(workload.fewest_timed_slides, math.ceil(tiles / len(job.xy)))
    before = workload.read_ahead_slides + 1
    after = math.ceil(workload.read_ahead_slides / 2)
    paths = [
        slides.write_slide(folder / f"{seed:04}.svs", kind, workload.tiles_across, seed).path
        for seed in range(before + timed_slides + after)
    ]
    settings = load_settings(pairs=[f"reading.workers={WORKERS}"])
    run = tiled_run(paths, folder / "encoder", folder / "store", settings)

    start = time.perf_counter()
    with compute.recording() as row.compute:
        embed_anew(run)
    row.details |= {
        "slides": len(paths),
        "timed_slides": timed_slides,
        "seconds_with_start_up": time.perf_counter() - start,
    }
    row.rate = _steady_rate(run, before, timed_slides)
    expect_decoder(row.compute, NVTIFF, JOINED)
    context.save_row(row)


def _baseline_rate(reference: ReferenceCDNet, job: ReadJob, seconds: float) -> float:
    """The workers deliver their batches in waves, so only whole waves are timed. The first holds the start-up."""
    endless = 10**6
    batches = feature_batches(reference, job, endless, WORKERS)

    def wave() -> int:
        tiles = [len(next(batches).cpu()) for _ in range(WORKERS)]
        return sum(tiles)

    wave()
    start, tiles = time.perf_counter(), wave()
    while time.perf_counter() - start < seconds:
        tiles += wave()
    rate = tiles / (time.perf_counter() - start)
    batches.close()
    return rate


def _steady_rate(run: Run, before: int, timed_slides: int) -> float:
    """Times the slides in the middle of the run, by when their feature files were written.

    The first slides pay for the start-up, and are read ahead meanwhile. The last have the decoders to themselves.
    """
    tiled = tile_index.usable(run, run.plan.slides)
    (encoder,) = embed.encoders_of(run)
    files = [Path(output.path(embed.FILE)) for output in embed.find_all(run, tiled, encoder)]
    finished = sorted((file.stat().st_mtime, slide.n_tiles) for file, slide in zip(files, tiled, strict=True))
    (start, _), *timed = finished[before - 1 : before + timed_slides]
    end, _ = timed[-1]
    return sum(tiles for _, tiles in timed) / (end - start)
