"""Tiles a second of the whole DINO loop, from packs, beside the compiled reference step with no loader."""

import torch

from benchmarks.gpu.results import Row
from benchmarks.gpu.worker import Context
from benchmarks.pretrain import time_whole_loop, write_drawn_pack
from benchmarks.rates import DEVICE, ON_GPU, best_rate, reference_precision, release_memory
from benchmarks.reference_dino import reference_step_alone
from cdnet import compute

_MUST = 1.7
_ROUNDS = 2
_REFERENCE_GIB_A_TILE = {"bfloat16": 0.2, "float32": 0.4}
"""The memory that the reference step takes, which is about twice what cdnet's does."""
_SPARE_GIB = 3


def measure(context: Context) -> None:
    workload = context.workload
    batch = batch_that_fits(workload.largest_dino_batch)
    # A smaller card is also slower, so it takes fewer steps.
    steps = workload.dino_steps // min(4, workload.largest_dino_batch // batch)
    settings = workload.network.model_copy(update={"batch_size": batch, "max_steps": steps, "processes": 1})
    baseline = f"Reference step alone{', compiled and recorded' if ON_GPU else ''}, {reference_precision()}"
    row = Row(f"Whole DINO loop, batch {batch}", "tiles/s", baseline, context.target(_MUST), details={"steps": steps})

    pack = write_drawn_pack(context.folder / "pack", settings)
    with compute.recording() as row.compute:
        row.rate = time_whole_loop([pack], settings, context.folder / "training")
    context.save_row(row)

    release_memory()
    row.baseline_rate = best_rate(batch, _ROUNDS, reference_step_alone(settings))
    context.save_row(row)


def batch_that_fits(largest: int) -> int:
    """Halves the batch until the reference step fits on the card. cdnet then uses that batch."""
    if not ON_GPU:
        return largest
    free_gib = torch.cuda.mem_get_info(DEVICE)[0] / 2**30 - _SPARE_GIB
    batch = largest
    while batch > 2 and batch * _REFERENCE_GIB_A_TILE[reference_precision()] > free_gib:
        batch //= 2
    return batch
