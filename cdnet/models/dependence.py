"""How much an encoder's features depend on what only 20× shows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.geometry import CONTEXT_FACTOR
from cdnet.models.encoder import Encoder
from cdnet.models.network import shrink


@torch.inference_mode()
def detail_shares(encoder: Encoder, tiles: Tensor) -> Tensor:
    """For each feature, the share of its variation over uint8 tiles that goes when their detail is flattened.

    A flattened tile has the same 5× image and nothing finer. The share is 0 for a feature that does not notice, or
    that moves alike in every tile, and 1 for one whose new values are unrelated to its old ones.
    """
    whole, flat = [], []
    for tile in tiles.split(1):
        whole.append(encoder(tile))
        flat.append(encoder(F.interpolate(shrink(tile, CONTEXT_FACTOR), scale_factor=CONTEXT_FACTOR)))
    a, b = (torch.cat(part).flatten(0, -2).double() for part in (whole, flat))
    return ((a - b).var(0) / (a.var(0) + b.var(0))).nan_to_num().clamp(max=1)
