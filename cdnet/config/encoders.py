"""How encoders that need no training are named: `MODEL@SCALE`, or a folder."""

from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches

from cdnet.config.layout import COARSEST_MPP, FINEST_MPP
from cdnet.config.pretrain import TRAINED
from cdnet.errors import Refusal
from cdnet.geometry import TILE_MPP

DESCRIPTION_FILE, WEIGHTS_FILE = "encoder.json", "encoder.safetensors"
"""The files in a stored encoder's folder."""
_PYRAMID = "-pyramid"
_SCALES = "a magnification such as @20x, or µm per pixel such as @0.5"

# timm's default `resnet18` has other weights than torchvision's, which the paper used.
_ALIASES = dict.fromkeys(("resnet18", "resnet18-imagenet"), "resnet18.tv_in1k")


@dataclass(frozen=True)
class FrozenSpec:
    """A published model and the scale at which it sees tissue."""

    source: str
    """What `timm.create_model` takes: a timm name, `hf-hub:OWNER/NAME` or `local-dir:FOLDER`."""

    mpp: float
    """The scale, in µm per pixel."""

    pyramid: bool = False
    """Whether a slide's smaller levels are read without being checked against the full scan."""

    @property
    def name(self) -> str:
        """The one spelling that stands for all the ways of naming this encoder."""
        suffix = _PYRAMID if self.pyramid else ""
        magnification = 10 / self.mpp
        scale = f"{magnification:g}x" if magnification == round(magnification, 1) else f"{self.mpp:g}"
        return f"{self.source.removeprefix('hf-hub:')}@{scale}{suffix}"


def parse_frozen(name: str) -> FrozenSpec:
    """Parses a name like `resnet18@5x`, `resnet18@10x-pyramid`, `MahmoodLab/UNI@0.5` or `local-dir:FOLDER@20x`."""
    model, at, scale = (part.strip() for part in name.rpartition("@"))
    if not at:
        model = scale
    family = model.lower().partition("_")[0]
    trained = [known for known in TRAINED if known.partition("@")[0] == family]
    if trained and (family.startswith("cdnet") or "_" not in model):  # timm's `vit_small...` is published
        raise Refusal(
            f"'{name}' has no published weights: it is pre-trained on your slides. Leave out --encoder and use "
            f"--set pretrain.encoder={' or '.join(trained)}, or give --encoder the folder of an earlier run's encoder."
        )
    if not at and (similar := get_close_matches(model.lower(), TRAINED, n=1, cutoff=0.8)):
        raise Refusal(f"There is no encoder '{name}'. Did you mean {similar[0]}, which is pre-trained on your slides?")
    if not at:
        raise Refusal(
            f"The encoder '{name}' is not an encoder folder and names no scale. A published model must be told "
            f"what magnification to see: add {_SCALES}, as in '{model}@20x'."
        )
    if not model:
        raise Refusal(f"The encoder '{name}' names no model. Write MODEL@SCALE, as in 'resnet18@20x'.")
    scale = scale.lower()
    mpp = _mpp(name, scale.removesuffix(_PYRAMID))
    return FrozenSpec(_source(model), mpp, pyramid=scale.endswith(_PYRAMID) and mpp > TILE_MPP)


def _source(model: str) -> str:
    if model.startswith("local-dir:"):
        return model
    if model.startswith(("/", "./", "../", "~")):
        return f"local-dir:{model}"
    repository = model.removeprefix("hf-hub:").removeprefix("hf_hub:")
    return f"hf-hub:{repository}" if "/" in repository else _ALIASES.get(model.lower(), model)


def _mpp(name: str, scale: str) -> float:
    return parse_scale(scale, f"The encoder '{name}'")


def parse_scale(scale: str, asker: str) -> float:
    """Returns a scale like `20x` or `0.5` in µm per pixel. `asker` is what a refusal says has asked for it."""
    with suppress(ValueError, ZeroDivisionError):
        mpp = 10 / float(scale[:-1]) if scale.endswith(("x", "×")) else float(scale)
        if FINEST_MPP <= mpp <= COARSEST_MPP:
            return mpp
    raise Refusal(
        f"{asker} asks for the scale '{scale}'. Give {_SCALES}. "
        f"The range is {10 / FINEST_MPP:g}x to {10 / COARSEST_MPP:g}x, which is {FINEST_MPP} to {COARSEST_MPP:g} µm."
    )
