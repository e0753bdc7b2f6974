"""What the training loop and the encoders need of any network."""

from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdnet.geometry import CONTEXT_FACTOR, TILE_PX

INSTANCE_PX = TILE_PX // CONTEXT_FACTOR
"""Side of the image that a network sees; CD-Net sees the detail under it as well."""

Colour = Sequence[float]
UNIT_MEAN, UNIT_STD = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)


def unit_scale(image: Tensor) -> float:
    """What brings an image into [0, 1]. Everywhere in this package pixels are uint8, or floats in [0, 1]."""
    return 1 / 255 if image.dtype == torch.uint8 else 1.0


def shrink(tiles: Tensor, factor: int) -> Tensor:
    """The mean of blocks of `factor` pixels a side, as floats in [0, 1]."""
    if factor == 1:
        return tiles
    if tiles.is_cpu and tiles.dtype == torch.uint8 and not tiles.shape[2] % factor and not tiles.shape[3] % factor:
        # The same numbers ten times sooner: no full-size floats, and no pooling over only three channels.
        rows = reduce(Tensor.add_, (tiles[:, :, at::factor] for at in range(1, factor)), tiles[:, :, ::factor].short())
        return reduce(torch.add, (rows[..., at::factor] for at in range(factor))) / factor**2 * unit_scale(tiles)
    floats = tiles if tiles.is_floating_point() else tiles.float()
    return F.avg_pool2d(floats, factor) * unit_scale(tiles)


class Network(nn.Module):
    """Turns images into vectors of `width` numbers, and applies its own input scaling."""

    width: int
    depth: int = 0
    """Blocks that take drop path."""
    uses_detail = False
    regions = 1
    """Vectors that `features` gives along an image's side."""
    gain: Tensor
    shift: Tensor

    def __init__(self, mean: Colour, std: Colour) -> None:
        super().__init__()
        self.register_buffer("gain", 1 / torch.tensor(std).view(3, 1, 1), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean).view(3, 1, 1) * self.gain, persistent=False)

    def scaling(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The network's input is `image · gain + shift`."""
        return self.gain * unit_scale(image), self.shift

    def standardise(self, image: Tensor) -> Tensor:
        gain, shift = self.scaling(image)
        return image * gain + shift

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        """(B, 3, H, W) → (B, width). `detail` is (B, 3, 4H, 4W); `keep` holds drop path factors (depth, 2, B)."""
        raise NotImplementedError

    @property
    def feature_width(self) -> int:
        return self.width

    def features(self, image: Tensor, detail: Tensor | None) -> Tensor:
        """What is stored, (B, regions², feature_width), where `encode` gives what is pre-trained."""
        return self.encode(image, detail)[:, None]
