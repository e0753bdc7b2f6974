"""What the training loop and the encoders need of any network."""

from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Colour = Sequence[float]
UNIT_MEAN = (0.0, 0.0, 0.0)
UNIT_STD = (1.0, 1.0, 1.0)


def unit_scale(image: Tensor) -> float:
    """Returns the factor that brings an image into [0, 1]. In this package, pixels are uint8 or floats in [0, 1]."""
    return 1 / 255 if image.dtype == torch.uint8 else 1.0


def shrink(tiles: Tensor, factor: int) -> Tensor:
    """Averages blocks of `factor` pixels a side into floats in [0, 1]. A factor of 1 returns the tiles unchanged."""
    if factor == 1:
        return tiles
    divides_evenly = tiles.shape[2] % factor == tiles.shape[3] % factor == 0
    if tiles.is_cpu and tiles.dtype == torch.uint8 and divides_evenly:
        # Summing integers gives the same numbers ten times sooner, because it makes no full-size floats.
        rows = tiles[:, :, ::factor].short()
        for offset in range(1, factor):
            rows += tiles[:, :, offset::factor]
        sums = reduce(torch.add, (rows[..., offset::factor] for offset in range(factor)))
        return sums / factor**2 * unit_scale(tiles)
    floats = tiles if tiles.is_floating_point() else tiles.float()
    return F.avg_pool2d(floats, factor) * unit_scale(tiles)


def resize(images: Tensor, px: int) -> Tensor:
    """Brings square images to this side: by block means if that fits, and otherwise by a cubic filter."""
    factor, remainder = divmod(images.shape[2], px)
    if not remainder:
        return shrink(images, factor)
    floats = images.float() * unit_scale(images)
    return F.interpolate(floats, px, mode="bicubic", antialias=True).clamp(0, 1)


class EncoderNetwork(nn.Module):
    """Turns images into vectors of `width` numbers, and applies its own input scaling."""

    uses_detail = False
    regions = 1
    """The number of vectors that `features` returns along an image's side."""
    gain: Tensor
    shift: Tensor

    def __init__(self, width: int, depth: int, mean: Colour, std: Colour) -> None:
        """`depth` is the number of blocks that take drop path."""
        super().__init__()
        self.width = width
        self.depth = depth
        self.register_buffer("gain", 1 / torch.tensor(std).view(3, 1, 1), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean).view(3, 1, 1) * self.gain, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.gain.device

    def scaling(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gain and shift with which the network's input is `image · gain + shift`."""
        return self.gain * unit_scale(image), self.shift

    def standardise(self, image: Tensor) -> Tensor:
        gain, shift = self.scaling(image)
        return image * gain + shift

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        """Turns images (B, 3, H, W) into the vectors (B, width) that are pre-trained.

        `detail` is the same tissue at 20×, (B, 3, 4H, 4W). `keep` holds the drop path factors, (depth, 2, B).
        """
        raise NotImplementedError

    @property
    def feature_width(self) -> int:
        return self.width

    def features(self, image: Tensor, detail: Tensor | None) -> Tensor:
        """Returns the features that are stored, (B, regions², feature_width). By default they are those of `encode`."""
        return self.encode(image, detail)[:, None]
