"""Tiles per second through the full-size CD-Net, beside the reference model with the same weights.

    python -m benchmarks.encoder

Both start from uint8 tiles on the device. On a GPU the reference model runs in bfloat16 with its blocks compiled.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rates import DEVICE, ON_GPU, best_rates, drawn_tiles, print_hardware, print_table
from benchmarks.reference import ReferenceCDNet
from cdnet.config.pretrain import TRANSFORMER_SIZES, PretrainSettings
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.gpu import autocast

_DISTINCT_TILES = 8


def reference_model(settings: PretrainSettings) -> ReferenceCDNet:
    size = TRANSFORMER_SIZES[settings.size]
    return ReferenceCDNet(size["width"], size["heads"], size["depth"])


def encoder_and_reference(settings: PretrainSettings) -> tuple[Encoder, ReferenceCDNet]:
    """Returns an encoder and the reference model, on the device and with the same random weights."""
    part = describe_trained(settings)
    reference = reference_model(settings)
    network = part.build()
    reference.load_state_dict(network.state_dict())
    return Encoder([part], [network]).to(DEVICE), reference.to(DEVICE).eval()


def tiles_on_device(count: int) -> Tensor:
    distinct = drawn_tiles(min(count, _DISTINCT_TILES)).to(DEVICE)
    return distinct[torch.arange(count) % len(distinct)]


@torch.no_grad()
def least_cosine(encoder: Encoder, reference: ReferenceCDNet, tiles: Tensor) -> float:
    """Compares the encoder's features with the reference model's in float32. Call it before compiling that model."""
    exact = reference.from_tiles(tiles[:_DISTINCT_TILES])
    features = encoder.embed(tiles)[:_DISTINCT_TILES, 0]
    return F.cosine_similarity(features.double(), exact.double()).min().item()


def reference_forward(reference: ReferenceCDNet, tiles: Tensor) -> Callable[[], Tensor]:
    """Returns the baseline's work. On a GPU, this compiles the model's blocks in place."""
    if ON_GPU:
        reference.compile_blocks()

    @torch.no_grad()
    def forward() -> Tensor:
        with autocast(DEVICE):
            return reference.from_tiles(tiles)

    return forward


def main() -> None:
    print_hardware()
    encoder, reference = encoder_and_reference(PretrainSettings())
    tiles = tiles_on_device(256 if ON_GPU else 8)
    cosine = least_cosine(encoder, reference, tiles)
    baseline = "Reference, blocks compiled" if ON_GPU else "Reference"
    works = {baseline: reference_forward(reference, tiles), "cdnet": partial(encoder.embed, tiles)}
    print_table(f"Encoder, batch {len(tiles)}", best_rates(len(tiles), 6, works))
    print(f"\nLeast cosine to the reference model in float32: {cosine:.6f}")


if __name__ == "__main__":
    main()
