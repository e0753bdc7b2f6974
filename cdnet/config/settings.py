"""All the settings, loaded from a preset, a YAML file and `key=value` pairs."""

import difflib
import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, model_validator
from pydantic_core import ErrorDetails

from cdnet.config import DEFAULT_PRESET
from cdnet.config.cohort import CohortSettings, SplitSettings
from cdnet.config.evaluation import RECIPE, MilSettings
from cdnet.config.monitoring import MonitoringSettings
from cdnet.config.prediction import PredictionSettings
from cdnet.config.pretrain import PRESETS as PRETRAINING
from cdnet.config.pretrain import PretrainSettings
from cdnet.config.retraining import RetrainingSettings
from cdnet.config.section import Section
from cdnet.config.slurm import SlurmSettings
from cdnet.config.storage import StorageSettings
from cdnet.config.task import TaskSettings
from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.config.written import read_file, read_pair
from cdnet.errors import Refusal

PRESETS: dict[str, dict[str, Any]] = {
    "tcga-lung": {"pretrain": PRETRAINING["tcga-lung"]},
    "camelyon16": {"pretrain": PRETRAINING["camelyon16"], "mil": {"outputs": "one"}},
    "tiny": {"pretrain": PRETRAINING["tiny"], "mil": {"lr": 1e-3, "weight_decay": 5e-3}},
}


class Settings(Section):
    task: TaskSettings = TaskSettings()
    cohort: CohortSettings = CohortSettings()
    split: SplitSettings = SplitSettings()
    tiling: TilingSettings = TilingSettings()
    reading: ReadingSettings = ReadingSettings()
    pretrain: PretrainSettings = PretrainSettings()
    mil: MilSettings = MilSettings()
    predict: PredictionSettings = PredictionSettings()
    retrain: RetrainingSettings = RetrainingSettings()
    storage: StorageSettings = StorageSettings()
    monitoring: MonitoringSettings = MonitoringSettings()
    slurm: SlurmSettings = SlurmSettings()

    @model_validator(mode="after")
    def _columns_fit_the_task(self) -> Self:
        named = [bool(self.cohort.time_column), bool(self.cohort.event_column)]
        if self.task.kind == "survival" and not all(named):
            raise ValueError("task.kind=survival needs both cohort.time_column and cohort.event_column")
        if all(named) and str(self.cohort.time_column).casefold() == str(self.cohort.event_column).casefold():
            raise ValueError("cohort.time_column and cohort.event_column must be two different columns")
        if self.cohort.event_values and self.task.kind != "survival":
            raise ValueError("cohort.event_values is for survival, so set task.kind=survival")
        if (self.cohort.merge_labels or self.cohort.drop_labels) and self.task.kind in ("regression", "survival"):
            raise ValueError(
                f"cohort.merge_labels and cohort.drop_labels are for classes, which {self.task.kind} does not have. "
                "Leave slides out with cohort.filters"
            )
        return self

    def for_target(self, target: str) -> Self:
        """Returns the settings with this as the only label column."""
        return self.model_copy(update={"cohort": self.cohort.model_copy(update={"label_column": target})})

    def with_out(self, uri: str) -> Self:
        return self.model_copy(update={"predict": self.predict.model_copy(update={"out": uri})})


def load_settings(preset: str = DEFAULT_PRESET, config: Path | None = None, pairs: Sequence[str] = ()) -> Settings:
    """Returns the preset's settings, overridden by the YAML file and then by the pairs."""
    if preset.lower() not in PRESETS:
        raise Refusal(f"There is no preset {preset!r}. Choose one of: {', '.join(PRESETS)}.")
    values = dict(flatten(PRESETS[preset.lower()]))
    known = dict(flatten(Settings().model_dump()))
    lists = {"cohort.label_column", *(key for key, default in known.items() if default == ())}
    if config:
        values |= read_file(config, lists)
    for pair in pairs:
        values |= read_pair(pair, Settings.model_fields, lists)

    nested: dict[str, Any] = {}
    for key, value in values.items():
        if value is None and key in Settings.model_fields:  # a section with nothing under it
            continue
        if key not in known:
            near = difflib.get_close_matches(key, known, 1)
            hint = f"Did you mean {near[0]}?" if near else "`cdnet settings` lists them."
            raise Refusal(f"There is no setting {key!r}. {hint}")
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        raise Refusal("\n".join(map(_explain, error.errors()))) from None


def as_yaml(settings: Settings) -> str:
    """Returns the settings as YAML, with each description as a comment."""
    lines = []
    for name, section in settings:
        lines.append(f"{name}:")
        for key, value in section.model_dump(mode="json").items():
            meaning = type(section).model_fields[key].description or ""
            lines += textwrap.wrap(meaning, 120, initial_indent="  # ", subsequent_indent="  # ")
            lines.append(f"  {_yaml_line(section, key, json.dumps(value, ensure_ascii=False))}")
    return "\n".join(lines)


def _yaml_line(section: Section, key: str, value: str) -> str:
    """A saved copy of the defaults must neither confirm that the labels are classes, nor fix a classifier's recipe."""
    if isinstance(section, TaskSettings) and key == "kind" and key not in section.model_fields_set:
        return f"# {key}: {value}"
    if isinstance(section, MilSettings) and key in RECIPE and section.has_default_of(section.classifier, key):
        return f"{key}: null  # {value} for {section.classifier}"
    return f"{key}: {value}"


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values of nested mappings as (dotted key, value) pairs."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    reason = error["msg"].removeprefix("Value error, ").rstrip(".")
    if isinstance(error["input"], dict):
        return f"The {key} settings conflict: {reason}." if key else f"The settings conflict: {reason}."
    return f"The setting {key} cannot be {error['input']!r}: {reason}."
