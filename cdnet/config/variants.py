"""The variants of the slide classifier's settings that a study compares, from `--vary`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from pydantic import BaseModel

from cdnet.config.evaluation import MilSettings
from cdnet.config.settings import Settings
from cdnet.config.study import MAX_ROWS
from cdnet.config.written import read_list, write_pair
from cdnet.errors import Refusal

Vary = Mapping[str, Iterable[Any]] | Iterable[str]
"""What `--vary` takes, as `{"mil.lr": [1e-4, 1e-3]}` or `["mil.lr=1e-4,1e-3"]`."""

_EXAMPLE = "mil.lr=1e-4,1e-3"


class Variant(BaseModel):
    values: dict[str, str]
    """The value of each varied setting, as the user wrote it."""
    mil: MilSettings

    @property
    def name(self) -> str:
        return " ".join(f"{key.removeprefix('mil.')}={value}" for key, value in self.values.items())


def variants_of(vary: Vary, load: Callable[[Sequence[str]], Settings]) -> list[Variant]:
    """Returns a variant for each combination of the values. The first setting changes slowest.

    `load` returns the user's settings with some more `key=value` pairs. Each variant is loaded anew, so that it gets
    its own classifier's defaults.
    """
    choices = _choices(vary)
    if not choices:
        return []
    combinations = math.prod(map(len, choices.values()))
    if combinations > MAX_ROWS:
        raise Refusal(f"--vary gives {combinations:,} combinations, above a study's limit of {MAX_ROWS} rows.")
    variants: dict[MilSettings, Variant] = {}
    for combination in product(*choices.values()):
        values = dict(zip(choices, combination, strict=True))
        mil = load([f"{key}={value}" for key, value in values.items()]).mil
        variants.setdefault(mil, Variant(values=values, mil=mil))
    return list(variants.values())


def _choices(vary: Vary) -> dict[str, list[str]]:
    """Returns the values of each setting, as text."""
    if isinstance(vary, Mapping):
        entries = [(key, _as_texts(key, values)) for key, values in vary.items()]
    else:
        entries = list(map(_parse, [vary] if isinstance(vary, str) else vary))
    choices: dict[str, list[str]] = {}
    for name, values in entries:
        key = name.strip().lower()
        if not key.startswith("mil."):
            raise Refusal(
                f"--vary takes the slide classifier's settings, as in {_EXAMPLE}, and {name!r} is not one. "
                "To compare encoders, repeat --encoder."
            )
        if key in choices:
            raise Refusal(f"--vary names {key} twice. Give all its values at once, as in {_EXAMPLE}.")
        if not values:
            raise Refusal(f"--vary gives {key} no values. Write them as in {_EXAMPLE}.")
        choices[key] = values
    return choices


def _parse(text: str) -> tuple[str, list[str]]:
    key, _, listed = text.partition("=")
    try:
        values = list(read_list(listed.strip()))
        if all(isinstance(value, str) for value in values):
            return key, values
    except ValueError:
        pass
    raise Refusal(f"--vary is written as in {_EXAMPLE}, not {text!r}.")


def _as_texts(key: str, values: Iterable[Any]) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise Refusal(f"`vary` takes a list of values for {key}, not {values!r}.")
    return [write_pair(key, value).partition("=")[2] for value in values]
