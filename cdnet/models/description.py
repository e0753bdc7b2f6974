"""`encoder.json`: all that is needed to rebuild an encoder's networks, and how they were made.

timm takes longer to import than a slide takes to classify, so only the networks that need it import it.
"""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from cdnet.config.known_encoders import Pooling
from cdnet.config.layout import COARSEST_MPP, FINEST_MPP
from cdnet.config.pretrain import PretrainSettings
from cdnet.config.section import Section
from cdnet.geometry import IMAGE_PX, TILE_UM
from cdnet.models import hugging_face
from cdnet.models.cdnet import CDNet
from cdnet.models.network import UNIT_MEAN, UNIT_STD, EncoderNetwork
from cdnet.models.regions import RegionalCDNet
from cdnet.models.vit import ViT
from cdnet.models.wrapped import WrappedNetwork

VERSION = 2

_OWN_NETWORKS = {"cdnet": CDNet, "cdnet-regions": RegionalCDNet, "vit": ViT}

_SCALINGS = {
    "unit": (UNIT_MEAN, UNIT_STD),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "he": ((0.7, 0.55, 0.72), (0.2, 0.2, 0.15)),  # round figures for stained tissue
}


class Preprocessing(Section):
    mpp: float = Field(ge=FINEST_MPP, le=COARSEST_MPP)
    """µm per pixel of the image that the network sees. CD-Net also sees the same tissue at 0.5."""

    input_px: int = Field(IMAGE_PX, ge=32, le=1024, exclude_if=lambda px: px == IMAGE_PX)
    """The side of that image."""

    mean: tuple[float, float, float] = UNIT_MEAN
    """Subtracted from RGB values in [0, 1]."""

    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = UNIT_STD
    """Divides the values after that."""

    direct: bool = Field(False, exclude_if=lambda direct: not direct)
    """If true, slides are read at `mpp`. Otherwise they are read at 0.5 and averaged."""

    pyramid: bool = Field(False, exclude_if=lambda pyramid: not pyramid)
    """If true, slides are read at `mpp` from their smaller levels, with no check against the full scan."""


class Transformer(Section):
    kind: Literal["cdnet", "cdnet-regions", "vit", "tnt"]
    width: PositiveInt
    heads: PositiveInt
    depth: PositiveInt

    def build(self, scaling: Preprocessing) -> EncoderNetwork:
        arguments = self.width, self.heads, self.depth, scaling.mean, scaling.std
        if self.kind == "tnt":
            from cdnet.models.baselines import TNT

            return TNT(*arguments)
        return _OWN_NETWORKS[self.kind](*arguments)


class ResNet(Section):
    kind: Literal["resnet"] = "resnet"
    width: PositiveInt
    depth: PositiveInt

    def build(self, scaling: Preprocessing) -> EncoderNetwork:
        from cdnet.models.baselines import instance_norm_resnet

        return WrappedNetwork(instance_norm_resnet(self.width, self.depth), self.width, scaling.mean, scaling.std)


class Timm(Section):
    kind: Literal["timm"] = "timm"
    width: PositiveInt
    model: str
    arguments: dict[str, Any]

    def build(self, scaling: Preprocessing) -> EncoderNetwork:
        from cdnet.models import timm_models

        model = timm_models.build(self.model, self.arguments)
        return WrappedNetwork(model, self.width, scaling.mean, scaling.std)


class HuggingFace(Section):
    kind: Literal["transformers"] = "transformers"
    width: PositiveInt
    config: dict[str, Any]
    pooling: Pooling = "class"

    def build(self, scaling: Preprocessing) -> EncoderNetwork:
        return WrappedNetwork(hugging_face.build(self.config, self.pooling), self.width, scaling.mean, scaling.std)


class EncoderPart(Section):
    """Describes one network of an encoder, and the scale at which it sees tissue."""

    name: str
    architecture: Transformer | ResNet | Timm | HuggingFace
    preprocessing: Preprocessing
    recipe: dict[str, Any]
    """The pre-training settings, or where published weights came from."""

    def build(self) -> EncoderNetwork:
        """Builds the network with random weights."""
        return self.architecture.build(self.preprocessing)


class Description(Section):
    format: Literal["cdnet-encoder"] = "cdnet-encoder"
    version: int = VERSION
    parts: list[EncoderPart] = Field(min_length=1)
    """Several parts are a late fusion: their features are joined in this order."""


def describe_trained(settings: PretrainSettings) -> EncoderPart:
    """Describes the network that these settings train."""
    default_scaling = "imagenet" if settings.views == "dino" else "unit"
    mean, std = _SCALINGS[settings.input_scaling or default_scaling]
    return EncoderPart.model_validate(
        {
            "name": settings.encoder,
            "architecture": {"kind": settings.kind, **settings.shape},
            "preprocessing": {"mpp": TILE_UM / settings.grid / IMAGE_PX, "mean": mean, "std": std},
            "recipe": settings.recipe(),
        }
    )
