"""CD-Net's sizes as timm models. No weights are published: train them, then use `cdnet.load_encoder`."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model

from cdnet.config.pretrain import Size
from cdnet.geometry import TILE_PX
from cdnet.models.cdnet import CDNet
from cdnet.models.description import TRANSFORMER_SIZES
from cdnet.models.network import UNIT_MEAN, UNIT_STD

_INPUT = {"input_size": (3, TILE_PX, TILE_PX), "mean": UNIT_MEAN, "std": UNIT_STD, "crop_pct": 1.0}

# timm looks this name up in the module of each registered model.
default_cfgs = generate_default_cfgs(
    {f"cdnet_{size}": {**_INPUT, "num_classes": 0, "classifier": "head"} for size in TRANSFORMER_SIZES}
)


def _create(size: Size, pretrained: bool, in_chans: int = 3, **arguments: Any) -> CDNet:
    if in_chans != 3:
        raise ValueError(f"CD-Net takes RGB tiles, not {in_chans} channels.")
    arguments = {**TRANSFORMER_SIZES[size], **arguments}
    return build_model_with_cfg(CDNet, f"cdnet_{size}", pretrained, kwargs_filter=("in_chans",), **arguments)


@register_model
def cdnet_tiny(pretrained: bool = False, **arguments: Any) -> CDNet:
    """For tests and laptops."""
    return _create("tiny", pretrained, **arguments)


@register_model
def cdnet_small(pretrained: bool = False, **arguments: Any) -> CDNet:
    """The paper's model for TCGA lung."""
    return _create("small", pretrained, **arguments)


@register_model
def cdnet_medium(pretrained: bool = False, **arguments: Any) -> CDNet:
    """The paper's model for Camelyon16."""
    return _create("medium", pretrained, **arguments)
