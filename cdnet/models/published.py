"""Published models, fetched through timm or transformers."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import _hub
from torch import nn

from cdnet.config.encoders import FrozenSpec
from cdnet.errors import Refusal
from cdnet.geometry import IMAGE_PX
from cdnet.models import hugging_face
from cdnet.models.baselines import timm_arguments
from cdnet.models.description import EncoderPart, HuggingFace, Preprocessing, Timm
from cdnet.models.network import EncoderNetwork
from cdnet.models.wrapped import WrappedNetwork, pooled_output

_SWIGLU = {"mlp_layer": "SwiGLUPacked"}

# Arguments that these models' cards ask the caller to pass, because their config.json lacks them.
_CARD_ARGUMENTS: dict[str, dict[str, Any]] = {
    "mahmoodlab/uni": {"init_values": 1e-5, "dynamic_img_size": True},
    "mahmoodlab/uni2-h": {
        "img_size": 224,
        "patch_size": 14,
        "depth": 24,
        "num_heads": 24,
        "init_values": 1e-5,
        "embed_dim": 1536,
        "mlp_ratio": 2.66667 * 2,
        "no_embed_class": True,
        "reg_tokens": 8,
        "dynamic_img_size": True,
        **_SWIGLU,
    },
    "paige-ai/virchow": _SWIGLU,
    "paige-ai/virchow2": _SWIGLU,
}


def fetch(spec: FrozenSpec) -> tuple[EncoderPart, EncoderNetwork]:
    """Returns a published model with its description, or refuses it unless all of its weights load."""
    try:
        with torch.random.fork_rng(devices=[]):  # Building the model draws weights, and the caller's seed must hold.
            return _fetch(spec)
    except Refusal:
        raise
    except Exception as error:  # timm, transformers, the hub and the model's code share no type of error.
        reason = " ".join(str(error).split())[:400]
        raise Refusal(
            f"The encoder '{spec.name}' cannot be loaded ({type(error).__name__}: {reason}). Check the name and "
            "the network; a gated model also needs its terms accepted on Hugging Face and HF_TOKEN set."
        ) from error


def _fetch(spec: FrozenSpec) -> tuple[EncoderPart, EncoderNetwork]:
    scheme, _, place = spec.source.partition(":")
    if scheme == "hf-hub":
        repository, _, revision = place.partition("@")
        config_file = Path(_hub.download_from_hf(place, "config.json"))
    elif scheme == "local-dir":
        repository = place = str(Path(place).expanduser())
        revision = ""
        config_file = Path(place, "config.json")
    else:
        return _from_timm(spec, spec.source, registered_config(spec.source), spec.source, {})

    config = json.loads(config_file.read_bytes())
    if "architecture" not in config:  # Only timm's format has this field.
        return _from_transformers(spec, repository, revision or None, hugging_face.stated_precision(config))
    config, architecture, arguments = _hub.load_model_config_from_path(config_file.parent)
    arguments = arguments | _CARD_ARGUMENTS.get(repository.lower(), {})
    return _from_timm(spec, f"{scheme}:{place}", config, architecture, arguments)


def registered_config(name: str) -> dict[str, Any]:
    """Returns timm's configuration of the published weights that have this name."""
    if not timm.is_model(name):
        similar = timm.list_models(f"*{name.partition('.')[0]}*", pretrained=True)[:3]
        hint = f" Similar names: {', '.join(similar)}." if similar else ""
        raise Refusal(f"timm has no model named '{name}'. A Hugging Face id is written OWNER/NAME.{hint}")
    known = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    if known is None or not known.has_weights:
        raise Refusal(f"timm has no published weights for '{name}'. Choose another encoder.")
    return known.to_dict()


def _from_timm(
    spec: FrozenSpec, source: str, config: dict[str, Any], architecture: str, arguments: dict[str, Any]
) -> tuple[EncoderPart, EncoderNetwork]:
    arguments = {**arguments, "num_classes": 0}
    if config.get("fixed_input_size") and tuple(config["input_size"][1:]) != (IMAGE_PX, IMAGE_PX):
        arguments["img_size"] = IMAGE_PX  # resizing the image instead would change its scale
    model: Any = timm.create_model(source, pretrained=True, **timm_arguments(arguments)).eval()
    described = Timm(width=_width(model, spec), model=architecture, arguments=arguments)
    return _part(spec, described, model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def _from_transformers(
    spec: FrozenSpec, place: str, revision: str | None, precision: str | None
) -> tuple[EncoderPart, EncoderNetwork]:
    model, mean, std = hugging_face.download(place, revision)
    part, network = _part(spec, HuggingFace(width=_width(model, spec), config=model.config()), model, mean, std)
    if precision == "bfloat16":  # float32 is only how most weights are saved, and float16 is the default.
        part.recipe["precision"] = precision
    return part, network


@torch.no_grad()
def _width(model: nn.Module, spec: FrozenSpec) -> int:
    output = pooled_output(model, torch.zeros(1, 3, IMAGE_PX, IMAGE_PX))
    if output.ndim != 2:
        raise Refusal(
            f"The model '{spec.name}' returns the shape {tuple(output.shape[1:])} for an image, where an encoder must "
            "return one vector. Choose another encoder."
        )
    return output.shape[1]


def _part(
    spec: FrozenSpec, architecture: Timm | HuggingFace, model: nn.Module, mean: Any, std: Any
) -> tuple[EncoderPart, EncoderNetwork]:
    scaling = Preprocessing(mpp=spec.mpp, mean=mean, std=std, direct=True, pyramid=spec.pyramid)
    part = EncoderPart(name=spec.name, architecture=architecture, preprocessing=scaling, recipe={"source": spec.source})
    return part, WrappedNetwork(model, architecture.width, scaling.mean, scaling.std)
