"""Published models, fetched through timm."""

from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import _hub

from cdnet.config.encoders import FrozenSpec
from cdnet.errors import Refusal
from cdnet.models.baselines import TimmNetwork, pooled, timm_arguments
from cdnet.models.description import Part, Preprocessing, Timm
from cdnet.models.network import INSTANCE_PX, Network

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


def fetch(spec: FrozenSpec) -> tuple[Part, Network]:
    """The model with all its published weights, or a refusal."""
    try:
        return _fetch(spec)
    except Refusal:
        raise
    except Exception as error:  # timm, the hub and the model's own code each have their errors
        reason = " ".join(str(error).split())[:400]
        raise Refusal(
            f"The encoder '{spec.name}' cannot be loaded ({type(error).__name__}: {reason}). Check the name and "
            "the network; a gated model also needs its terms accepted on Hugging Face and HF_TOKEN set."
        ) from error


def _fetch(spec: FrozenSpec) -> tuple[Part, Network]:
    source, config, architecture, arguments = _look_up(spec.source)
    arguments = {**arguments, "num_classes": 0}
    if config.get("fixed_input_size") and tuple(config["input_size"][1:]) != (INSTANCE_PX, INSTANCE_PX):
        arguments["img_size"] = INSTANCE_PX  # resizing the image instead would change its scale
    model: Any = timm.create_model(source, pretrained=True, **timm_arguments(arguments)).eval()
    with torch.no_grad():
        output = pooled(model, torch.zeros(1, 3, INSTANCE_PX, INSTANCE_PX))
    if output.ndim != 2:
        raise Refusal(f"The model '{spec.name}' gives {tuple(output.shape[1:])} for an image, and not one vector.")
    part = Part(
        name=spec.name,
        architecture=Timm(width=output.shape[1], model=architecture, arguments=arguments),
        preprocessing=Preprocessing(mpp=spec.mpp, mean=model.pretrained_cfg["mean"], std=model.pretrained_cfg["std"]),
        recipe={"source": spec.source, "tag": config.get("tag"), "timm": timm.__version__},
    )
    return part, TimmNetwork(model, output.shape[1], part.preprocessing.mean, part.preprocessing.std)


def _look_up(source: str) -> tuple[str, dict[str, Any], str, dict[str, Any]]:
    """What to ask timm for, its data about the weights, the architecture's name and that architecture's arguments."""
    scheme, _, place = source.partition(":")
    try:
        if scheme == "local-dir":
            folder = Path(place).expanduser()
            config, architecture, arguments = _hub.load_model_config_from_path(folder)
            return f"{scheme}:{folder}", config, architecture, arguments
        if scheme == "hf-hub":
            config, architecture, arguments = _hub.load_model_config_from_hf(place)
            return source, config, architecture, arguments | _CARD_ARGUMENTS.get(place.partition("@")[0].lower(), {})
    except KeyError as error:
        raise Refusal(f"'{place}' is not in timm's format: its config.json lacks {error}.") from error
    if not timm.is_model(source):
        similar = timm.list_models(f"*{source.partition('.')[0]}*", pretrained=True)[:3]
        hint = f" Similar names: {', '.join(similar)}." if similar else ""
        raise Refusal(f"timm has no model named '{source}'. A Hugging Face id is written OWNER/NAME.{hint}")
    known = timm.models.get_pretrained_cfg(source, allow_unregistered=False)
    if known is None or not known.has_weights:
        raise Refusal(f"timm has no published weights for '{source}'.")
    return source, known.to_dict(), source, {}
