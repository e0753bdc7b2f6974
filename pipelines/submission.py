"""Turns the options of `cdnet submit` and `cdnet schedule` into a compiled pipeline and its parameters."""

import re
import shlex
import tempfile
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from kfp import compiler

from cdnet.cluster.package import Package
from cdnet.config.encoders import parse_frozen
from cdnet.config.known_encoders import short_name
from cdnet.config.pretrain import TRAINED
from cdnet.config.settings import Settings, flatten, load_settings
from cdnet.config.study import choose
from cdnet.config.variants import variants_of
from cdnet.config.written import read_file, read_pair, write_pair
from cdnet.errors import Refusal
from cdnet.events import Event, Listener
from cdnet.pipelines.placement import Cluster
from cdnet.pipelines.tcga_lung import build
from cdnet.planning.targets import check_targets
from cdnet.store.backends import PREFIXES
from cdnet.wording import flag

_PATH_SETTINGS = ("cohort.regions", "cohort.masks", "storage.gdc_folder", "predict.out")
_PATH_PREFIXES = (*PREFIXES, "local-dir:", "/", ".", "~")


def package_of(file: Path | None, options: Mapping[str, Any], listener: Listener) -> Package:
    """Returns the compiled file that was given, or else the training pipeline compiled with these cluster options."""
    if file:
        if options:
            raise Refusal(
                f"{flag(next(iter(options)))} is fixed in a compiled --pipeline. "
                "Leave it out, or compile the pipeline again with it."
            )
        return Package(file.read_bytes(), str(file))
    if "image" not in options:
        raise Refusal("Give --image, a container image with cdnet installed, or a compiled --pipeline.")
    cluster = Cluster(**options)
    if cluster.image_warning:
        listener(Event("warning", cluster.image_warning))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pipeline.yaml")
        compiler.Compiler().compile(build(cluster), str(file))
        return Package(file.read_bytes(), file.name)


def parameters_of(
    package: Package, options: Mapping[str, Any], earlier: Mapping[str, Any], interval: timedelta | None = None
) -> tuple[dict[str, Any], Settings]:
    """Returns a run's parameters and settings: the options that were given, on top of the `earlier` parameters.

    A --config replaces the earlier settings. `interval` is the longest gap between the runs of a schedule.
    """
    parameters = {**earlier, **_given_parameters(options)}
    preset = parameters.get("preset", package.default("preset"))
    preset = choose(parameters.get("table", "").strip(), preset, ()).preset
    config = options["config"]
    pairs = [] if config else shlex.split(parameters.get("settings", ""))
    pairs += options["pairs"] or ()
    settings = load_settings(preset, config, pairs)
    check_targets(settings)
    if settings.slurm.partition:
        raise Refusal("This submits to Kubeflow, so leave out the slurm settings. For Slurm, use `cdnet run`.")
    varied = filter(str.strip, parameters.get("vary", "").splitlines())
    variants_of(varied, lambda more: load_settings(preset, config, [*pairs, *more]))  # This refuses a wrong value.

    if interval:
        # Nobody watches a scheduled run, so by default one new slide must not start a pre-training.
        if package.takes("encoder") and not settings.retrain.encoder:
            pairs.append("retrain.encoder=on_growth")
        pairs.append(f"monitoring.every_hours={interval / timedelta(hours=1):.6g}")
        settings = load_settings(preset, config, pairs)

    text = _as_pairs(settings, preset, config, pairs)
    if text or "settings" in parameters:
        parameters["settings"] = text

    for key, value in flatten(settings.model_dump()):
        if key in _PATH_SETTINGS and value:
            package.check_reachable(key, value)
    _check_encoders(package, parameters.get("encoder", ""))
    _check_encoders(package, parameters.get("encoders", ""), trainable=TRAINED)
    return package.check_parameters(parameters), settings


def _given_parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {name: "\n".join(options[name]) for name in ("slides", "labels") if options[name]}
    for name in ("store", "project", "preset", "encoder", "shards"):
        if options[name] is not None:
            parameters[name] = options[name]
    for pair in options["parameters"] or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise Refusal(f"A --parameter is written NAME=VALUE, not {pair!r}.")
        parameters[name.strip()] = value
    return parameters


def _check_encoders(package: Package, lines: str, trainable: Collection[str] = ()) -> None:
    """Refuses an encoder that is not trainable, not published, and not in a folder that the cluster can reach."""
    for line in lines.splitlines():
        for name in _split_fusion(line):
            if not name or name.lower() in trainable:
                continue
            head, _, folder = name.partition(":")
            if folder and short_name(head):
                package.check_reachable("--encoder", folder)
            elif name.startswith(_PATH_PREFIXES) or ("/" in name and "@" not in name):
                package.check_reachable("--encoder", name.removeprefix("local-dir:"))
            else:
                parse_frozen(name)


def _split_fusion(name: str) -> list[str]:
    """Splits `A+B` into its encoders. A `+` after a folder is part of the folder's name, unless an encoder follows."""
    parts: list[str] = []
    for text in map(str.strip, name.split("+")):
        has_scale = re.fullmatch(r"[^/]*@[\d.]+x?(-pyramid)?", text)
        is_encoder = text.startswith(_PATH_PREFIXES) or has_scale or short_name(text)
        if parts and parts[-1].startswith(_PATH_PREFIXES) and not is_encoder:
            parts[-1] += f"+{text}"
        else:
            parts.append(text)
    return parts


def _as_pairs(settings: Settings, preset: str, config: Path | None, typed: Sequence[str]) -> str:
    """Writes the settings that were typed or differ from the preset, since the cluster cannot read a local --config."""
    defaults = dict(flatten(load_settings(preset).model_dump(mode="json")))
    typed_values = dict(item for pair in typed for item in read_pair(pair, Settings.model_fields, defaults).items())
    given = (read_file(config, defaults) if config else {}) | typed_values
    pairs = []
    for key, value in flatten(settings.model_dump(mode="json")):
        # Here a default differs from the same value given: each classifier has its own, and a kind confirms the labels.
        goes_by_presence = key.startswith(("mil.", "task."))
        if goes_by_presence and key in given:
            pairs.append(write_pair(key, None if given[key] is None else value))
        elif not goes_by_presence and (key in typed_values or value != defaults[key]):
            pairs.append(write_pair(key, value))
    return shlex.join(pairs)
