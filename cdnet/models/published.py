"""Published models, fetched through timm or transformers, and described so that they run as they were published."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from timm.models import _hub
from torch import nn

from cdnet.config.encoders import FrozenSpec
from cdnet.config.known_encoders import KNOWN
from cdnet.config.workload import Workload
from cdnet.errors import Refusal
from cdnet.models import hugging_face, timm_models
from cdnet.models.counting import count_work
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
    with _explaining_failures(spec):
        place, revision, config = _locate(spec)
        if "architecture" not in config:  # Only timm's format has this field.
            return _from_transformers(spec, place, revision, config)
        return _from_timm(spec, place, config, timm_input_px)


def count(spec: FrozenSpec) -> Workload:
    """Counts the work of a model that has no short name. Only its configuration is fetched."""
    with _explaining_failures(spec):
        place, revision, config = _locate(spec)
        if "architecture" not in config:
            input_px, *_ = hugging_face.own_input(place, revision, config)
            return count_work(partial(hugging_face.build, config, "class"), input_px)
        input_px = timm_models.own_input_px(config, config["model_args"])
        arguments = config["model_args"] | {"num_classes": 0}
        if config.get("fixed_input_size"):
            arguments["img_size"] = input_px
        return count_work(partial(timm_models.build, config["architecture"], arguments), input_px)


@contextmanager
def _explaining_failures(spec: FrozenSpec) -> Iterator[None]:
    try:
        with torch.random.fork_rng(devices=[]):  # Building the model draws weights, and the caller's seed must hold.
            yield
    except Refusal:
        raise
    except Exception as error:  # timm, transformers, the hub and the model's code share no type of error.
        raise Refusal(f"The encoder '{spec.name}' cannot be loaded. {_explained(spec, error)}") from error


def _locate(spec: FrozenSpec) -> tuple[str, str | None, dict[str, Any]]:
    """Returns the name by which its library loads the model, any revision that goes with it, and its configuration."""
    scheme, _, place = spec.source.partition(":")
    if spec.folder:
        repository = place = str(spec.folder)
        revision = ""
        config_file = spec.folder / "config.json"
    elif scheme == "hf-hub":
        repository, _, revision = place.partition("@")
        config_file = Path(_hub.download_from_hf(place, "config.json"))
    else:
        config = timm_models.registered_config(spec.source)
        return spec.source, None, config | {"architecture": spec.source, "model_args": {}}

    config = json.loads(config_file.read_bytes())
    if "architecture" not in config:
        return repository, revision or None, config
    config, architecture, arguments = _hub.load_model_config_from_path(config_file.parent)
    return f"{scheme}:{place}", None, config | {"architecture": architecture, "model_args": arguments}


def _from_timm(
    spec: FrozenSpec, source: str, config: dict[str, Any], input_px: int | None
) -> tuple[EncoderPart, EncoderNetwork]:
    architecture, arguments = config["architecture"], config["model_args"]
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
    if folder and not folder.is_dir():
        return f"There is no folder {folder}. Check its path."
    if folder and not (folder / "config.json").is_file():
        return f"There is no config.json in {folder}. Give the folder that holds it, with the weights beside it."
    if folder and (pointer := next(filter(_is_lfs_pointer, sorted(folder.glob("*.*"))), None)):
        return f"{pointer} is only git's pointer to the real file. Run `git lfs pull` where the Hub can be reached."
    if isinstance(error, pickle.UnpicklingError) or isinstance(error.__cause__, pickle.UnpicklingError):
        return "Its checkpoint is damaged or holds more than weights, and cdnet reads only weights. Use safetensors."

    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}."
    if not folder:
        return _why_not_on_the_hub(spec, error) or reason
    if spec.known:
        return f"{reason} Check that the folder is a whole copy of {spec.known.repository}."
    return f"{reason} If it is a copy of an encoder that has a short name, write NAME:FOLDER, as in 'uni2-h:{folder}'."


def _why_not_on_the_hub(spec: FrozenSpec, error: BaseException | None) -> str | None:
    """Finds the Hub's own error among the causes, since timm and transformers wrap it."""
    repository = spec.source.removeprefix("hf-hub:").partition("@")[0] if ":" in spec.source else f"timm/{spec.source}"
    match error:
        case None:
            return None
        case hub_errors.GatedRepoError():
            return (
                f"The repository {repository} is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN "
                "to a token of that account which may read gated repositories."
            )
        case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
            known = [one.repository for one in KNOWN.values()]
            similar = [] if repository in known else get_close_matches(repository, known, n=1, cutoff=0.8)
            advice = f"Did you mean {similar[0]}?" if similar else "Check the spelling of OWNER/NAME."
            return f"Hugging Face has no repository {repository}, or none that HF_TOKEN may read. {advice}"
        case hub_errors.RevisionNotFoundError():
            return f"The repository {repository} has no such branch, tag or commit. Check what follows its first @."
        case hub_errors.LocalEntryNotFoundError():
            why = "HF_HUB_OFFLINE is set" if hub_constants.HF_HUB_OFFLINE else _why_unreachable(error.__cause__)
            folder = f"{spec.short_name}:FOLDER" if spec.known else "local-dir:FOLDER@SCALE"
            return (
                f"{repository} is not in Hugging Face's cache on this machine, or only in part, and {why}. "
                f"If this machine must stay offline, copy the repository to it and give --encoder {folder}."
            )
        case hub_errors.EntryNotFoundError():
            return f"The repository {repository} lacks the config.json or the weights of a timm or transformers model."
    return _why_not_on_the_hub(spec, error.__cause__ or error.__context__)


def _why_unreachable(cause: BaseException | None) -> str:
    detail = " ".join(str(cause).split())[:200]
    return f"{hub_constants.ENDPOINT} cannot be reached ({detail}). Check the network, HTTPS_PROXY and HF_ENDPOINT"


def _is_lfs_pointer(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            return file.suffix in (".safetensors", ".bin", ".pth") and opened.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError:
        return False
