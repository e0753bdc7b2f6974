"""Published models, fetched through timm or transformers, and described so that they run as they were published."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from timm.models import _hub
from torch import nn

from cdnet.config.encoders import FrozenSpec
from cdnet.errors import Refusal
from cdnet.models import hugging_face, timm_models
from cdnet.models.description import EncoderPart, HuggingFace, Preprocessing, Timm
from cdnet.models.network import Colour, EncoderNetwork
from cdnet.models.wrapped import WrappedNetwork, pooled_output

_GLOBAL_POOLS = {"class": "token", "class+mean": ""}
"""timm's name for each pooling. With none, `pooled_output` gets all the tokens and joins them."""
_LFS_POINTER = b"version https://git-lfs"


def fetch(spec: FrozenSpec, timm_input_px: int | None = None) -> tuple[EncoderPart, EncoderNetwork]:
    """Returns a published model with its description, or refuses it unless all of its weights load.

    `timm_input_px` adapts a timm model to another input size than its own.
    """
    try:
        with torch.random.fork_rng(devices=[]):  # Building the model draws weights, and the caller's seed must hold.
            return _fetch(spec, timm_input_px)
    except Refusal:
        raise
    except Exception as error:  # timm, transformers, the hub and the model's code share no type of error.
        raise Refusal(f"The encoder '{spec.name}' cannot be loaded. {_explained(spec, error)}") from error


def _fetch(spec: FrozenSpec, timm_input_px: int | None) -> tuple[EncoderPart, EncoderNetwork]:
    scheme, _, place = spec.source.partition(":")
    if spec.folder:
        repository = place = str(spec.folder)
        revision = ""
        config_file = spec.folder / "config.json"
    elif scheme == "hf-hub":
        repository, _, revision = place.partition("@")
        config_file = Path(_hub.download_from_hf(place, "config.json"))
    else:
        return _from_timm(spec, spec.source, timm_models.registered_config(spec.source), spec.source, {}, timm_input_px)

    config = json.loads(config_file.read_bytes())
    if "architecture" not in config:  # Only timm's format has this field.
        return _from_transformers(spec, repository, revision or None, config)
    config, architecture, arguments = _hub.load_model_config_from_path(config_file.parent)
    return _from_timm(spec, f"{scheme}:{place}", config, architecture, arguments, timm_input_px)


def _from_timm(
    spec: FrozenSpec,
    source: str,
    config: dict[str, Any],
    architecture: str,
    arguments: dict[str, Any],
    input_px: int | None,
) -> tuple[EncoderPart, EncoderNetwork]:
    known = spec.known
    input_px = input_px or (known.input_px if known else timm_models.own_input_px(config, arguments))
    arguments = arguments | {"num_classes": 0}
    if known:
        arguments |= {**known.arguments, "global_pool": _GLOBAL_POOLS[known.pooling]}
    other_size = config.get("fixed_input_size") and tuple(config["input_size"][1:]) != (input_px, input_px)
    if known or other_size:
        arguments["img_size"] = input_px  # timm resamples position embeddings that were saved for another size.

    model, arguments = timm_models.load(source, arguments)
    mean, std = known.colours if known else (model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    described = Timm(width=_width(spec, model, input_px), model=architecture, arguments=arguments)
    return _part(spec, described, model, _preprocessing(spec, input_px, mean, std))


def _from_transformers(
    spec: FrozenSpec, place: str, revision: str | None, config: dict[str, Any]
) -> tuple[EncoderPart, EncoderNetwork]:
    if "AutoModel" in config.get("auto_map", {}):  # Otherwise the library's nearest network would take its place.
        raise Refusal(
            f"The network of '{spec.name}' is defined by code in its repository, which cdnet never runs. "
            "Compute its features with another tool, and give them to --features."
        )
    known = spec.known
    pooling = known.pooling if known else "class"
    model = hugging_face.download(place, revision, pooling)
    input_px, mean, std = (known.input_px, *known.colours) if known else hugging_face.own_input(place, revision, config)
    described = HuggingFace(width=_width(spec, model, input_px), config=model.config(), pooling=pooling)
    part, network = _part(spec, described, model, _preprocessing(spec, input_px, mean, std))
    if hugging_face.stated_precision(config) == "bfloat16":  # float32 is only how most weights are saved.
        part.recipe.setdefault("precision", "bfloat16")
    return part, network


@torch.no_grad()
def _width(spec: FrozenSpec, model: nn.Module, input_px: int) -> int:
    output = pooled_output(model, torch.zeros(1, 3, input_px, input_px))
    if output.ndim != 2:
        raise Refusal(
            f"The model '{spec.name}' returns the shape {tuple(output.shape[1:])} for an image, where an encoder must "
            "return one vector. Choose another encoder."
        )
    return output.shape[1]


def _preprocessing(spec: FrozenSpec, input_px: int, mean: Colour, std: Colour) -> Preprocessing:
    return Preprocessing(mpp=spec.mpp, input_px=input_px, mean=mean, std=std, direct=True, pyramid=spec.pyramid)


def _part(
    spec: FrozenSpec, architecture: Timm | HuggingFace, model: nn.Module, scaling: Preprocessing
) -> tuple[EncoderPart, EncoderNetwork]:
    recipe = {"source": spec.source}
    if spec.known:
        recipe["precision"] = spec.known.precision
    part = EncoderPart(name=spec.name, architecture=architecture, preprocessing=scaling, recipe=recipe)
    return part, WrappedNetwork(model, architecture.width, scaling.mean, scaling.std)


def _explained(spec: FrozenSpec, error: Exception) -> str:
    """Returns why a model did not load, and what to do about it."""
    folder = spec.folder
    if folder and not (folder / "config.json").is_file():
        return f"There is no config.json in {folder}. Give the folder that holds it, with the weights beside it."
    if folder and (pointer := next(filter(_is_lfs_pointer, sorted(folder.glob("*.*"))), None)):
        return f"{pointer} is only git's pointer to the real file. Run `git lfs pull` where the Hub can be reached."
    if isinstance(error, pickle.UnpicklingError) or isinstance(error.__cause__, pickle.UnpicklingError):
        return "Its checkpoint is damaged or holds more than weights, and cdnet reads only weights. Use safetensors."

    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}."
    if not folder:
        return (
            f"{reason} Check the name and the network; a gated model also needs its terms accepted on Hugging Face "
            "and HF_TOKEN set. On an offline machine, give a folder: see docs/encoders.md."
        )
    if spec.known:
        return f"{reason} Check that the folder is a whole copy of {spec.known.repository}."
    return f"{reason} If it is a copy of an encoder that has a short name, write NAME:FOLDER, as in 'uni2-h:{folder}'."


def _is_lfs_pointer(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            return file.suffix in (".safetensors", ".bin", ".pth") and opened.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError:
        return False
