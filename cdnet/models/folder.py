"""The folder that stores an encoder."""

import json
from pathlib import Path
from typing import Any

import pydantic
import safetensors.torch
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from cdnet.config.encoders import DESCRIPTION_FILE, WEIGHTS_FILE
from cdnet.config.layout import PatchLayout, tile_spec
from cdnet.config.pretrain import REGIONS, TRANSFORMER_SIZES
from cdnet.config.tiling import TilingSettings
from cdnet.errors import Refusal, check_version
from cdnet.models.description import VERSION, Description
from cdnet.models.encoder import TIMM_INPUT, Encoder

_RANDOM_FILLS = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_")


def save_encoder(encoder: Encoder, folder: Path) -> None:
    # The weights are copied, because safetensors refuses shared memory, as in an encoder fused with itself.
    weights = {name: value.to("cpu", copy=True).contiguous() for name, value in encoder.state_dict().items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
    (folder / DESCRIPTION_FILE).write_text(encoder.description.model_dump_json(indent=2) + "\n", encoding="utf-8")
    write_timm_config(folder)


def write_timm_config(folder: Path) -> None:
    """Writes config.json, with which `timm.create_model("local-dir:FOLDER", pretrained=True)` loads the encoder."""
    part, *others = _read_description(folder / DESCRIPTION_FILE).parts
    shape = part.architecture.model_dump()
    kind = shape.pop("kind")
    sizes = [size for size, known in TRANSFORMER_SIZES.items() if shape == known]
    config: dict[str, Any] = {"architecture": "cdnet_encoder", "num_classes": 0, "pretrained_cfg": TIMM_INPUT}
    if not others and not tile_spec([PatchLayout.of(part.model_dump())], TilingSettings()).is_standard:
        px = part.preprocessing.input_px
        config["pretrained_cfg"] = TIMM_INPUT | {"input_size": (3, px, px)}
    if kind.startswith("cdnet") and sizes and not others:
        arguments = part.preprocessing.model_dump(include={"mean", "std"})
        if kind in REGIONS:
            arguments["regions"] = True
        config |= {"architecture": f"cdnet_{sizes[0]}", "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def load_encoder(folder: Path) -> Encoder:
    """Loads an encoder on the CPU, in evaluation mode. Refuses a folder whose weights are incomplete or not finite."""
    parts = _read_description(folder / DESCRIPTION_FILE).parts
    try:
        weights = safetensors.torch.load_file(folder / WEIGHTS_FILE)
    except (OSError, safetensors.SafetensorError) as error:
        raise Refusal(f"The encoder's weights {folder / WEIGHTS_FILE} cannot be read: {error}") from error
    for name, value in weights.items():
        if value.mul(0).sum().isnan():  # This is several times quicker than `isfinite`.
            raise Refusal(f"The encoder in {folder} is damaged: its weight {name} is not finite. Use another copy.")
    try:
        with torch.random.fork_rng(devices=[]), _SkipRandomInit():
            encoder = Encoder(parts, [part.build() for part in parts])
        encoder.load_state_dict(weights)
    except (RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:400]
        raise Refusal(
            f"The weights in {folder} do not fit the network that {DESCRIPTION_FILE} describes: {reason}"
        ) from error
    return encoder


class _SkipRandomInit(TorchFunctionMode):
    """A context in which new layers draw no random weights. Drawing them takes several times as long as loading."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and func.__name__ in _RANDOM_FILLS:
            return target
        return func(*args, **(kwargs or {}))


def _read_description(path: Path) -> Description:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"{path.parent} is not an encoder: {path.name} cannot be read ({error}).") from error
    version = found.get("version") if isinstance(found, dict) else None
    if not isinstance(version, int):
        raise Refusal(f"{path} does not describe an encoder: it has no format version.")
    check_version(path, version, VERSION)
    try:
        return Description.model_validate(found)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Refusal(f"{path} does not describe an encoder: {place}: {first['msg']}.") from error
