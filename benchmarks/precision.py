"""How far float16 and bfloat16 move a published encoder's features, as a share of their spread between patches.

    python -m benchmarks.precision SLIDE... [--models NAME...]

It embeds the 16 patches at 20× of each slide's fullest tile, under autocast, on a GPU if there is one.
"""

import argparse

import torch
from torch import Tensor

import cdnet
from benchmarks.rates import DEVICE, print_hardware
from cdnet.config.encoders import parse_frozen
from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.models.encoder import frozen_encoder
from cdnet.models.gpu import autocast
from cdnet.models.precision import error_over_spread
from cdnet.slides.jobs import IndexJob
from cdnet.slides.tiling import index_slides

MODELS = (
    "vit_small_patch16_224.dino",
    "facebook/dinov2-small",
    "resnet18",
    "resnet50.a1_in1k",
    "mobilenetv3_small_100.lamb_in1k",
)


def fullest_tiles(paths: list[str]) -> Tensor:
    tiles = []
    for number, index in index_slides([IndexJob(path) for path in paths], TilingSettings(), ReadingSettings()):
        tiles.extend(cdnet.read_tiles(paths[number], [index.xy[index.tissue.argmax()]]))
    return torch.cat(tiles)


@torch.no_grad()
def errors(model: str, tiles: Tensor) -> list[float]:
    encoder = frozen_encoder(parse_frozen(f"{model}@20x")).to(DEVICE)
    exact = encoder(tiles)
    found = []
    for precision in (torch.float16, torch.bfloat16):
        with autocast(DEVICE, precision):
            found.append(error_over_spread(encoder(tiles).float(), exact))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", nargs="+")
    parser.add_argument("--models", nargs="+", default=MODELS)
    args = parser.parse_args()
    print_hardware()
    tiles = fullest_tiles(args.slides).to(DEVICE)
    print("\n| Model | float16 | bfloat16 |\n|---|--:|--:|")
    for model in args.models:
        cells = " | ".join(f"{error:.1%}" for error in errors(model, tiles))
        print(f"| `{model}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
