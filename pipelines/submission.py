"""From the options of `cdnet submit` and `cdnet schedule` to a compiled pipeline and its parameters."""

import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from kfp import compiler

from cdnet.cluster.package import Package
from cdnet.config.encoders import parse_frozen
from cdnet.config.pretrain import TRAINED
from cdnet.config.settings import Settings, flatten, load_settings
from cdnet.config.study import choose
from cdnet.config.written import write_pair
from cdnet.errors import Refusal
from cdnet.events import Event, Listener
from cdnet.pipelines.placement import Cluster
from cdnet.pipelines.tcga_lung import build

_PLACE_SETTINGS = ("cohort.regions", "storage.gdc_folder", "predict.out")
_PLACE_MARKS = ("gs://", "local-dir:", "/", ".", "~")


def package_of(file: Path | None, cluster: Mapping[str, Any], listener: Listener) -> Package:
    """The file that was given, or else the pipeline compiled for a `Cluster` with these fields."""
    if file:
        if cluster:
            raise Refusal(f"--{next(iter(cluster)).replace('_', '-')} is fixed in a compiled --pipeline.")
        return Package(Path(file).read_bytes(), str(file))
    if "image" not in cluster:
        raise Refusal("Give --image, a container image with cdnet installed, or a compiled --pipeline.")
    placed = Cluster(**cluster)
    if placed.caution:
        listener(Event("warning", placed.caution))
    with tempfile.TemporaryDirectory() as folder:
        compiler.Compiler().compile(build(placed), str(compiled := Path(folder, "pipeline.yaml")))
        return Package(compiled.read_bytes(), compiled.name)


def parameters_of(
    package: Package, options: Mapping[str, Any], earlier: Mapping[str, Any], every: timedelta | None = None
) -> tuple[dict[str, Any], Settings]:
    """The options that were given, over the `earlier` parameters. A --config replaces the earlier settings.

    `every` is a schedule's longest gap. Nobody watches a scheduled run, so a new slide must not start a pre-training.
    """
    parameters = dict(earlier)
    parameters |= {name: "\n".join(options[name]) for name in ("slides", "labels") if options[name]}
    parameters |= {
        name: options[name] for name in ("store", "project", "preset", "encoder", "shards") if options[name] is not None
    }
    for pair in options["parameters"] or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise Refusal(f"A parameter is written NAME=VALUE, not {pair!r}.")
        parameters[name.strip()] = value

    preset, config = parameters.get("preset", package.default("preset")), options["config"]
    preset = choose(parameters.get("table", "").strip(), preset, ()).preset
    pairs = [*([] if config else shlex.split(parameters.get("settings", ""))), *(options["pairs"] or ())]
    settings = load_settings(preset, config and Path(config), pairs)
    if every:
        pairs += ["retrain.encoder=on_growth"] if package.takes("encoder") and not settings.retrain.encoder else []
        pairs += [f"monitoring.every_hours={every / timedelta(hours=1):.6g}"]
        settings = load_settings(preset, config and Path(config), pairs)
    if (text := _as_pairs(settings, preset, pairs)) or "settings" in parameters:
        parameters["settings"] = text

    for key, place in flatten(settings.model_dump()):
        if key in _PLACE_SETTINGS and place:
            package.check_reach(key, place)
    _check_encoders(package, parameters)
    return package.checked(parameters), settings


def _check_encoders(package: Package, parameters: Mapping[str, Any]) -> None:
    for name, trainable in (("encoder", ()), ("encoders", TRAINED)):
        for part in (part for line in parameters.get(name, "").splitlines() for part in _parts(line)):
            if not part or part.lower() in trainable:
                continue
            if part.startswith(_PLACE_MARKS) or ("/" in part and "@" not in part):
                package.check_reach("--encoder", part.removeprefix("local-dir:"))
            else:
                parse_frozen(part)


def _parts(name: str) -> list[str]:
    """A `+` joins two encoders, or is in a folder's name: after a folder, unless another encoder plainly follows."""
    parts: list[str] = []
    for text in map(str.strip, name.split("+")):
        is_encoder = text.startswith(_PLACE_MARKS) or re.fullmatch(r"[^/]*@[\d.]+x?(-pyramid)?", text)
        if parts and parts[-1].startswith(_PLACE_MARKS) and not is_encoder:
            parts[-1] += f"+{text}"
        else:
            parts.append(text)
    return parts


def _as_pairs(settings: Settings, preset: str, typed: Sequence[str]) -> str:
    """What was typed or differs from the preset. The cluster cannot read a --config on this machine."""
    usual = dict(flatten(load_settings(preset).model_dump(mode="json")))
    keys = {pair.partition("=")[0].strip().lower() for pair in typed}
    values = flatten(settings.model_dump(mode="json"))
    return shlex.join(write_pair(key, value) for key, value in values if key in keys or value != usual[key])
