"""How encoders that need no training are named: a short name, `MODEL@SCALE`, or a folder."""

import os
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from cdnet.config.known_encoders import KNOWN, UNSUPPORTED, KnownEncoder, name_of_repository, origin_of, short_name
from cdnet.config.layout import COARSEST_MPP, FINEST_MPP
from cdnet.config.pretrain import TRAINED
from cdnet.errors import Refusal
from cdnet.geometry import TILE_MPP

DESCRIPTION_FILE, WEIGHTS_FILE = "encoder.json", "encoder.safetensors"
"""The files in a stored encoder's folder."""
_PYRAMID = "-pyramid"
_FOLDER = "local-dir:"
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

    short_name: str | None = None
    """The model's key in `KNOWN`, if it has one."""

    @property
    def known(self) -> KnownEncoder | None:
        return KNOWN[self.short_name] if self.short_name else None

    @property
    def folder(self) -> Path | None:
        """The folder that holds the model, if the source is one."""
        if not self.source.startswith(_FOLDER):
            return None
        return Path(os.path.expanduser(self.source.removeprefix(_FOLDER)))  # noqa: PTH111 (pathlib's fails on ~unknown)

    @property
    def name(self) -> str:
        """The one spelling that stands for all the ways of naming this encoder."""
        suffix = _PYRAMID if self.pyramid else ""
        magnification = 10 / self.mpp
        scale = f"{magnification:g}x" if magnification == round(magnification, 1) else f"{self.mpp:g}"
        model = self.source.removeprefix("hf-hub:")
        if self.short_name and self.folder:
            model = f"{self.short_name}:{self.source.removeprefix(_FOLDER)}"
        return f"{model}@{scale}{suffix}"


def parse_frozen(name: str) -> FrozenSpec:
    """Parses a name like `uni`, `uni:FOLDER`, `resnet18@5x`, `MahmoodLab/UNI@0.5` or `local-dir:FOLDER@20x`."""
    model, scale = _model_and_scale(name)
    _refuse_trained(name, model)
    source, short = _identified(name, model)
    if short in UNSUPPORTED:
        raise Refusal(
            f"cdnet cannot run '{name}', because {UNSUPPORTED[short]}. "
            "Compute its features with another tool, and give them to --features."
        )
    if scale is None:
        if not short or not short_name(model.partition(":")[0]):  # Only a short name implies its scale.
            raise _no_scale(name, model)
        return FrozenSpec(source, KNOWN[short].mpp, short_name=short)
    if not model:
        raise Refusal(f"The encoder '{name}' names no model. Write MODEL@SCALE, as in 'resnet18@20x'.")
    mpp = _mpp(name, scale.removesuffix(_PYRAMID))
    return FrozenSpec(source, mpp, pyramid=scale.endswith(_PYRAMID) and mpp > TILE_MPP, short_name=short)


def _model_and_scale(name: str) -> tuple[str, str | None]:
    model, at, scale = name.rpartition("@")
    if not at or "/" in scale:  # A folder's path may hold an @.
        return name.strip(), None
    return model.strip(), scale.strip().lower()


def _refuse_trained(name: str, model: str) -> None:
    family = model.lower().partition("_")[0]
    trained = [known for known in TRAINED if known.partition("@")[0] == family]
    if trained and (family.startswith("cdnet") or "_" not in model):  # timm's `vit_small...` is published
        raise Refusal(
            f"'{name}' has no published weights: it is pre-trained on your slides. Leave out --encoder and use "
            f"--set pretrain.encoder={' or '.join(trained)}, or give --encoder the folder of an earlier run's encoder."
        )


def _identified(name: str, model: str) -> tuple[str, str | None]:
    """Returns the model's source, and its short name if it has one."""
    head, colon, folder = model.partition(":")
    short = short_name(head)
    if short and colon and not folder:
        raise Refusal(f"The encoder '{name}' names no folder. Write '{short}:FOLDER', or just '{short}' for the Hub.")
    if short and folder:
        return f"{_FOLDER}{folder}", short
    if short in KNOWN:
        return f"hf-hub:{KNOWN[short].repository}", short

    source = _source(model)
    if source.startswith(_FOLDER):
        return source, name_of_repository(origin_of(Path(source.removeprefix(_FOLDER))))
    if colon and head not in ("hf-hub", "hf_hub"):
        raise Refusal(f"In the encoder '{name}', '{head}' is not a short name.{_suggestion(head)}")
    return source, short or name_of_repository(source)


def _no_scale(name: str, model: str) -> Refusal:
    if similar := get_close_matches(model.lower(), TRAINED, n=1, cutoff=0.8):
        return Refusal(f"There is no encoder '{name}'. Did you mean {similar[0]}, which is pre-trained on your slides?")
    if repository_of := name_of_repository(_source(model)):
        return Refusal(
            f"The encoder '{name}' names no scale. Write '{repository_of}', which sees the scale that it was "
            f"published for, or add {_SCALES}."
        )
    return Refusal(
        f"The encoder '{name}' is not an encoder folder or a short name, and names no scale.{_suggestion(model)} "
        f"Any other published model must be told what magnification to see: add {_SCALES}. {_scale_advice(model)}"
    )


def _scale_advice(model: str) -> str:
    source = _source(model)
    if ":" in source and not source.startswith("hf-hub:timm/"):
        return "Give the scale of the tissue that it was trained on, which its model card should state."
    # The models in timm's own list were trained on photographs, which have no scale.
    return f"'{model}@5x' is quick, and '{model}@20x' shows cells and has 16 times as many patches."


def _suggestion(text: str) -> str:
    text = text.lower()
    similar = [name for name in KNOWN if name.startswith(f"{text}-")] or get_close_matches(text, KNOWN, 1, 0.7)
    return f" Did you mean {' or '.join(similar)}?" if similar else ""


def _source(model: str) -> str:
    if model.startswith(_FOLDER):
        return model
    if model.startswith(("/", "./", "../", "~")):
        return f"{_FOLDER}{model}"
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
