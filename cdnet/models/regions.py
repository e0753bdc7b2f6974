"""A CD-Net that stores a vector for each of 4×4 regions of a tile, with a read-out of both streams.

Under DINO the paper's class token learns to do without the detail stream, and it thins a small focus out over the
whole tile. `docs/detail.md` has the reasons.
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
from cdnet.models.layers import PATCH_PX
from cdnet.models.vit import Fusion

_DETAIL_GAIN = 2.0  # what is finer than 5× has about half the contrast of the whole
_LEAST_VARIANCE = 1e-4


class RegionalCDNet(CDNet):
    """It has CD-Net's weights and is pre-trained as CD-Net is, through its class token."""

    regions = REGIONS["cdnet-regions"]

    def detail_filters(self) -> Tensor:
        """Blind to the 4×4 means, so that the detail stream cannot spend itself on what the context already shows."""
        blocks = self.detail_embed.weight.unflatten(3, (-1, CONTEXT_FACTOR)).unflatten(2, (-1, CONTEXT_FACTOR))
        return _DETAIL_GAIN * (blocks - blocks.mean((3, 5), keepdim=True)).view_as(self.detail_embed.weight)

    @property
    def feature_width(self) -> int:
        return 2 * self.width + DETAIL_WIDTH

    def features(self, image: Tensor, detail: Tensor | None) -> Tensor:
        """The tile's class token, then the spread in the region of the context tokens and of the detail tokens."""
        assert detail is not None
        last: list[Tensor] = []

        def fusions() -> Iterator[Fusion]:
            for layer, fine in self.fusions(detail):
                last[:] = [fine]
                yield layer, fine

        tokens = self.context_stream(image, fusions(), None, cells=True)
        return _read_out(tokens, last[0], image.shape[2] // PATCH_PX, self.regions)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """A head classifies the tile, from the mean of its regions."""
        return super().forward_head(features.mean(1) if self.num_classes else features, pre_logits)


@gpu.compiled_when_fast
def _read_out(tokens: Tensor, fine: Tensor, rows: int, regions: int) -> Tensor:
    """From context tokens (B, 1 + n, width) and detail tokens (B·n, 16, 24)."""
    cells, fine = tokens[:, 1:].float(), fine.float().view(len(tokens), -1, SUB_TOKENS, DETAIL_WIDTH)

    def pooled(*streams: Tensor) -> Tensor:
        """14 cells do not divide by 4, so a cell on the border of two regions counts in both."""
        return F.adaptive_avg_pool2d(torch.cat(streams, 2).mT.unflatten(2, (rows, -1)), regions).flatten(2).mT

    variance = pooled(cells.square(), fine.square().mean(2)) - pooled(cells, fine.mean(2)).square()
    spread = (variance.clamp(min=0) + _LEAST_VARIANCE).log() / 2
    return torch.cat([tokens[:, :1].float().expand(-1, regions**2, -1), spread], 2)
