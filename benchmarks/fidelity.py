"""How closely features on a grid of 256 or 512 px match the plain route: OpenSlide, a resize and the timm model.

python -m benchmarks.fidelity SLIDE...
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import timm
import torch
from PIL import Image

import cdnet

ENCODERS = ("mobilenetv3_small_100.lamb_in1k", "vit_small_patch16_224.dino")
GRIDS = ((256, 0.25), (512, 0.25))
"""Each has the side of a patch at 20×, and the overlap."""
PATCHES = 48
"""This many patches of each slide are compared, spread evenly over its rows."""


@torch.no_grad()
def plain_features(path: Path, xy: np.ndarray, size: int, patch_px: int, model: Any) -> torch.Tensor:
    """Reads each patch from the full scan, brings it to `patch_px` and then to the model's size, and embeds it."""
    config = model.pretrained_cfg
    images = []
    with openslide.OpenSlide(path) as slide:
        for corner in xy.tolist():
            region = slide.read_region(corner, 0, (size, size))
            image = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region).convert("RGB")
            for px in (patch_px, config["input_size"][-1]):
                image = image.resize((px, px), Image.Resampling.BICUBIC)
            images.append(np.asarray(image))
    pixels = (torch.tensor(np.stack(images)) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    return model(pixels.permute(0, 3, 1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", nargs="+", type=Path)
    parser.add_argument("--encoders", nargs="+", default=ENCODERS)
    args = parser.parse_args()
    print("| Encoder | Patch | Slide | Mean cosine | Lowest | Of different patches |\n|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as store:
        for name, (patch_px, overlap), path in product(args.encoders, GRIDS, args.slides):
            settings = {"tiling.patch_px": patch_px, "tiling.overlap": overlap}
            result = cdnet.embed(path, f"{name}@20x", store=store, settings=settings)
            bag = cdnet.read_features(result.feature_set, path.stem)
            rows = np.unique(np.linspace(0, len(bag.xy) - 1, PATCHES).astype(int))
            model = timm.create_model(name, pretrained=True, num_classes=0).eval()
            plain = plain_features(path, bag.xy[rows], bag.size, patch_px, model)
            ours = torch.tensor(bag.features[rows])
            same, other = (torch.cosine_similarity(ours, plain.roll(shift, 0)) for shift in (0, len(rows) // 2))
            cells = f"{same.mean():.3f} | {same.min():.3f} | {other.mean():.2f}"
            print(f"| {name} | {patch_px} | {path.name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
