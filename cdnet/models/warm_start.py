"""Starting the context stream from a published ViT, so that the untrained network gives that ViT's features."""

import re

import torch
from torch import Tensor

from cdnet.config.encoders import parse_frozen
from cdnet.errors import Refusal
from cdnet.models import published
from cdnet.models.cdnet import CDNet
from cdnet.models.layers import PATCH_PX
from cdnet.models.network import INSTANCE_PX, Network
from cdnet.models.vit import ViT

_OUR_NAMES = {
    r"^model\.": "",
    r"^blocks": "context",
    r"^patch_embed\.proj": "context_embed",
    r"^cls_token": "cls",
    r"^pos_embed": "context_pos",
    r"\.(attn|mlp)\.": ".",
}


@torch.no_grad()
def start_from(network: ViT, name: str) -> None:
    """`name` is a published encoder's without its scale. CD-Net's fusion layers are set to zero."""
    _, theirs = published.fetch(parse_frozen(f"{name}@5x"))
    weights = {_renamed(key): value for key, value in theirs.state_dict().items()}
    ours = {key: value for key, value in network.state_dict().items() if key.startswith(ViT.CONTEXT_WEIGHTS)}
    if _shapes(weights) != _shapes(ours):
        raise _misfit(network, name, f"its weights have other names or shapes (it is {theirs.width} wide)")
    network.load_state_dict(weights | _rescaled(weights, theirs, network), strict=False)

    # Heads, pooling, activation and the norms' epsilon have no weights to tell them by.
    image = torch.rand(1, 3, INSTANCE_PX, INSTANCE_PX, generator=torch.Generator().manual_seed(0))
    wanted, got = theirs.encode(image), ViT.encode(network, image)
    if not (got - wanted).norm() < 1e-3 * wanted.norm():
        raise _misfit(network, name, "with the same weights it computes other features")
    if isinstance(network, CDNet):
        for parameter in network.fuse.parameters():
            parameter.zero_()


def _renamed(key: str) -> str:
    for theirs, ours in _OUR_NAMES.items():
        key = re.sub(theirs, ours, key)
    return key


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in weights.items()}


def _rescaled(weights: dict[str, Tensor], theirs: Network, ours: Network) -> dict[str, Tensor]:
    """The patch embedding that gives, under our input scaling, what theirs gives under its own."""
    weight, gain = weights["context_embed.weight"], theirs.gain / ours.gain
    bias = weights["context_embed.bias"] + (weight * (theirs.shift - gain * ours.shift)).sum((1, 2, 3))
    return {"context_embed.weight": weight * gain, "context_embed.bias": bias}


def _misfit(network: ViT, name: str, why: str) -> Refusal:
    return Refusal(
        f"pretrain.warm_start cannot use '{name}': {why}. This pretrain.size needs a plain timm ViT with patches of "
        f"{PATCH_PX} px, width {network.width}, {network.context[0].heads} heads, {network.depth} blocks and a class "
        "token as its feature. vit_small_patch16_224.dino fits pretrain.size=small."
    )
