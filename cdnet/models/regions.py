"""A CD-Net that stores a vector for each of 4×4 regions of a tile, with a read-out of both streams.

Under DINO the paper's class token learns to do without the detail stream, and it thins a small focus out over the
whole tile.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.config.pretrain import REGIONS
from cdnet.geometry import CONTEXT_FACTOR
from cdnet.models import gpu
from cdnet.models.cdnet import CDNet
from cdnet.models.detail import DETAIL_WIDTH, SUB_TOKENS
from cdnet.models.layers import TOKEN_PX
from cdnet.models.vit import Fusion

_DETAIL_GAIN = 2.0  # what is finer than 5× has about half the contrast of the whole
_LEAST_VARIANCE = 1e-4


class RegionalCDNet(CDNet):
    """A CD-Net with another read-out. It has the same weights, and is pre-trained through its class token too."""

    regions = REGIONS["cdnet-regions"]

    def detail_filters(self) -> Tensor:
        """Returns filters that ignore the 4×4 means, so that the detail stream sees only what the context lacks."""
        weight = self.detail_embed.weight
        blocks = weight.unflatten(3, (-1, CONTEXT_FACTOR)).unflatten(2, (-1, CONTEXT_FACTOR))
        centred = blocks - blocks.mean((3, 5), keepdim=True)
        return _DETAIL_GAIN * centred.view_as(weight)

    @property
    def feature_width(self) -> int:
        return 2 * self.width + DETAIL_WIDTH

    def features(self, image: Tensor, detail: Tensor | None) -> Tensor:
        """Returns, for each region, the tile's class token and the spread of the context and the detail tokens."""
        assert detail is not None
        latest: list[Tensor] = []  # Only one layer's detail tokens are kept, to save memory.

        def fusions() -> Iterator[Fusion]:
            for layer, detail_tokens in self.fusions(detail):
                latest[:] = [detail_tokens]
                yield layer, detail_tokens

        tokens = self.context_stream(image, fusions(), None, cells=True)
        return _read_out(tokens, latest[0], image.shape[2] // TOKEN_PX, self.regions)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """Classifies the tile from the mean of its regions, if there is a head."""
        return super().forward_head(features.mean(1) if self.num_classes else features, pre_logits)


@gpu.compiled_when_fast
def _read_out(tokens: Tensor, detail: Tensor, rows: int, regions: int) -> Tensor:
    """Computes the regions' vectors from context tokens (B, 1 + n, width) and detail tokens (B·n, 16, 24)."""
    cells = tokens[:, 1:].float()
    detail = detail.float().view(len(tokens), -1, SUB_TOKENS, DETAIL_WIDTH)

    def region_means(*streams: Tensor) -> Tensor:
        """14 cells do not divide by 4, so a cell on the border of two regions counts in both."""
        planes = torch.cat(streams, 2).mT.unflatten(2, (rows, -1))
        return F.adaptive_avg_pool2d(planes, regions).flatten(2).mT

    mean_square = region_means(cells.square(), detail.square().mean(2))
    variance = mean_square - region_means(cells, detail.mean(2)).square()
    log_deviation = (variance.clamp(min=0) + _LEAST_VARIANCE).log() / 2
    class_token = tokens[:, :1].float().expand(-1, regions**2, -1)
    return torch.cat([class_token, log_deviation], 2)
