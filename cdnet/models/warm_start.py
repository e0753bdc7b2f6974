"""Starting the context stream from a published ViT, so that the untrained network gives that ViT's features."""

import re
from typing import cast

import torch
from torch import Tensor

from cdnet.config.encoders import parse_frozen
from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.geometry import IMAGE_PX
from cdnet.models import published
from cdnet.models.cdnet import CDNet
from cdnet.models.description import describe_trained
from cdnet.models.layers import TOKEN_PX
from cdnet.models.network import EncoderNetwork
from cdnet.models.vit import ViT

_OUR_NAMES = {
    r"^model\.": "",
    r"^blocks": "context",
    r"^patch_embed\.proj": "context_embed",
    r"^cls_token": "cls",
    r"^pos_embed": "context_pos",
    r"\.(attn|mlp)\.": ".",
}


def check_warm_start(settings: PretrainSettings) -> None:
    """Refuses a `pretrain.warm_start` that does not fit the network. PyTorch's random state is left as it was."""
    assert settings.warm_start
    with torch.random.fork_rng(devices=[]):
        start_from(cast(ViT, describe_trained(settings).build()), settings.warm_start)


@torch.no_grad()
def start_from(network: ViT, name: str) -> None:
    """Loads a published ViT, named without its scale, into the context stream, and zeroes CD-Net's fusion layers."""
    _, theirs = published.fetch(parse_frozen(f"{name}@5x"), IMAGE_PX)
    weights = {_renamed(key): value for key, value in theirs.state_dict().items()}
    ours = {key: value for key, value in network.state_dict().items() if key.startswith(ViT.CONTEXT_WEIGHTS)}
    if _shapes(weights) != _shapes(ours):
        raise _misfit(network, name, f"its weights have other names or shapes (it is {theirs.width} wide)")
    network.load_state_dict(weights | _rescaled(weights, theirs, network), strict=False)

    # Heads, pooling, activation and the norms' epsilon do not show in the weights, so the features are compared.
    image = torch.rand(1, 3, IMAGE_PX, IMAGE_PX, generator=torch.Generator().manual_seed(0))
    wanted = theirs.encode(image)
    got = ViT.encode(network, image)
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


def _rescaled(weights: dict[str, Tensor], theirs: EncoderNetwork, ours: EncoderNetwork) -> dict[str, Tensor]:
    """Returns the token embedding that computes, under our input scaling, what theirs does under its own."""
    weight = weights["context_embed.weight"]
    gain = theirs.gain / ours.gain
    shift = theirs.shift - gain * ours.shift
    bias = weights["context_embed.bias"] + (weight * shift).sum((1, 2, 3))
    return {"context_embed.weight": weight * gain, "context_embed.bias": bias}


def _misfit(network: ViT, name: str, why: str) -> Refusal:
    return Refusal(
        f"pretrain.warm_start cannot use '{name}': {why}. This pretrain.size needs a standard timm ViT with patches of "
        f"{TOKEN_PX} px, width {network.width}, {network.context[0].heads} heads, {network.depth} blocks and a class "
        "token as its feature. vit_small_patch16_224.dino fits pretrain.size=small."
    )
