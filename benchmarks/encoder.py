"""Tiles per second through the full-size CD-Net, beside the plain PyTorch model with the same weights.

    python benchmarks/encoder.py

Both start from uint8 tiles on the device. On a GPU the plain model runs in bfloat16 with its blocks compiled.
"""

import torch
import torch.nn.functional as F
from plain import PlainCDNet
from rates import DEVICE, ON_GPU, best_rates, drawn_tiles, print_hardware, print_table

from cdnet.config.pretrain import PretrainSettings
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.gpu import autocast


@torch.no_grad()
def main() -> None:
    print_hardware()
    part = describe_trained(PretrainSettings())
    encoder, plain = Encoder([part], [part.build()]).to(DEVICE), PlainCDNet().to(DEVICE).eval()
    plain.load_state_dict(encoder.networks[0].state_dict())
    tiles = drawn_tiles(8).repeat(32 if ON_GPU else 1, 1, 1, 1).to(DEVICE)
    exact = plain.from_tiles(tiles[:8])
    if ON_GPU:
        plain.compile_blocks()

    def run_plain() -> None:
        with autocast(DEVICE):
            plain.from_tiles(tiles)

    works = {"Plain, blocks compiled" if ON_GPU else "Plain": run_plain, "cdnet": lambda: encoder.embed(tiles)}
    print_table(f"Encoder, batch {len(tiles)}", best_rates(len(tiles), 6, works))
    cosine = F.cosine_similarity(encoder.embed(tiles)[:8, 0].double(), exact.double()).min()
    print(f"\nLeast cosine to the plain model in float32: {cosine:.6f}")


if __name__ == "__main__":
    main()
