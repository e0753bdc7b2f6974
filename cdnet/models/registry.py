"""CD-Net's sizes, and any stored encoder, as timm models. No weights are published: they come from a folder."""

from pathlib import Path
from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model

from cdnet.config.encoders import DESCRIPTION_FILE
from cdnet.config.pretrain import TRANSFORMER_SIZES, Size
from cdnet.models.cdnet import CDNet
from cdnet.models.encoder import TIMM_INPUT, Encoder
from cdnet.models.folder import load_encoder
from cdnet.models.regions import RegionalCDNet

# timm looks this name up in the module of each registered model.
default_cfgs = generate_default_cfgs(
    {f"cdnet_{size}": {**TIMM_INPUT, "num_classes": 0, "classifier": "head"} for size in TRANSFORMER_SIZES}
)


def _encoder_folder(config: Any) -> Path | None:
    """Returns the encoder folder that `local-dir:` named, which timm passes on in the pretrained configuration."""
    if not isinstance(config, dict) or config.get("source") != "local-dir":
        return None
    folder = Path(config["file"])
    return folder if (folder / DESCRIPTION_FILE).is_file() else None


def _create(size: Size, pretrained: bool, in_chans: int = 3, regions: bool = False, **arguments: Any) -> CDNet:
    if in_chans != 3:
        raise ValueError(f"CD-Net takes RGB tiles, not {in_chans} channels.")
    arguments = {**TRANSFORMER_SIZES[size], **arguments}
    folder = _encoder_folder(arguments.get("pretrained_cfg"))
    if pretrained and folder:
        # Left to itself, timm takes the folder's first weights file, which in a model's folder is the classifier.
        weights = load_encoder(folder).networks[0].state_dict()
        arguments["pretrained_cfg"] |= {"source": "", "file": None, "state_dict": weights, "classifier": "head"}
    network = RegionalCDNet if regions else CDNet
    return build_model_with_cfg(network, f"cdnet_{size}", pretrained, kwargs_filter=("in_chans",), **arguments)


@register_model
def cdnet_tiny(pretrained: bool = False, **arguments: Any) -> CDNet:
    """Builds a CD-Net that is small enough for tests and laptops."""
    return _create("tiny", pretrained, **arguments)


@register_model
def cdnet_small(pretrained: bool = False, **arguments: Any) -> CDNet:
    """Builds the paper's model for TCGA lung."""
    return _create("small", pretrained, **arguments)


@register_model
def cdnet_medium(pretrained: bool = False, **arguments: Any) -> CDNet:
    """Builds the paper's model for Camelyon16."""
    return _create("medium", pretrained, **arguments)


@register_model
def cdnet_encoder(pretrained: bool = False, pretrained_cfg: Any = None, num_classes: int = 0, **_: Any) -> Encoder:
    """Loads a stored encoder other than CD-Net: a baseline, a published model or a fusion. It has no head."""
    folder = _encoder_folder(pretrained_cfg)
    if not pretrained or not folder or num_classes:
        raise ValueError("This encoder loads with create_model('local-dir:FOLDER', pretrained=True) and has no head.")
    encoder: Any = load_encoder(folder)
    encoder.pretrained_cfg = pretrained_cfg
    encoder.num_features = encoder.width
    return encoder
