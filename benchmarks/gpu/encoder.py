"""Tiles a second through CD-Net, beside the reference model with the same weights and its blocks compiled."""

from functools import partial

from benchmarks.encoder import encoder_and_reference, least_cosine, reference_forward, tiles_on_device
from benchmarks.gpu.results import Row
from benchmarks.gpu.worker import Context
from benchmarks.rates import ON_GPU, best_rate, reference_precision
from cdnet import compute

_MUST = 2.3
_ROUNDS = 5
_LEAST_COSINE = 0.999


def measure(context: Context) -> None:
    batch = context.workload.encoder_batch
    encoder, reference = encoder_and_reference(context.workload.network)
    tiles = tiles_on_device(batch)
    baseline = f"Reference model{', blocks compiled' if ON_GPU else ''}, {reference_precision()}"
    row = Row(f"Encoder, batch {batch}", "tiles/s", baseline, context.target(_MUST))

    with compute.recording() as row.compute:
        row.rate = best_rate(batch, _ROUNDS, partial(encoder.embed, tiles))
    cosine = least_cosine(encoder, reference, tiles)
    if not cosine >= _LEAST_COSINE:
        raise RuntimeError(
            f"The features are wrong: their least cosine to the reference model's in float32 is {cosine}."
        )
    row.details = {"least_cosine_to_float32": cosine}
    context.save_row(row)

    row.baseline_rate = best_rate(batch, _ROUNDS, reference_forward(reference, tiles))
    context.save_row(row)
