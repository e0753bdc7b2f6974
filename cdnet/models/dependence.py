"""How much an encoder's features depend on what only 20× shows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.geometry import CONTEXT_FACTOR
from cdnet.models.encoder import Encoder
from cdnet.models.network import shrink


@torch.inference_mode()
def detail_shares(encoder: Encoder, tiles: Tensor) -> Tensor:
    """Returns, for each feature, the share of its variation over uint8 tiles that is lost with their detail.

    Each tile is embedded as it is, and flattened: with the same 5× image and nothing finer. The share is 0 for a
    feature that does not change, or changes alike in every tile, and 1 if its new values are unrelated to the old.
    """
    originals, flattened = [], []
    for tile in tiles.split(1):
        originals.append(encoder(tile))
        context = shrink(tile, CONTEXT_FACTOR)
        flattened.append(encoder(F.interpolate(context, scale_factor=CONTEXT_FACTOR)))
    before, after = (torch.cat(features).flatten(0, -2).double() for features in (originals, flattened))
    shares = (before - after).var(0) / (before.var(0) + after.var(0))
    return shares.nan_to_num().clamp(max=1)
