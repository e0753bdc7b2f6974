"""The commands as functions. Each shares the store with the command of its name, and raises `Refusal` as that does."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

from cdnet.errors import Refusal

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from cdnet.graph.plan import Goal
    from cdnet.mil.statistics import Estimate

Uri = str | os.PathLike[str]
Sources = Uri | Iterable[Uri]


class Options(TypedDict, total=False):
    store: Uri
    project: str
    preset: str
    config: Uri
    settings: Mapping[str, Any]
    """As `--set` takes them: `{"mil.epochs": 20}`."""


class Bag(NamedTuple):
    """One slide's features."""

    xy: np.ndarray
    """(N, 2) level-0 corners."""
    size: int
    """The side of each square, in level-0 pixels."""
    features: np.ndarray
    """float32 (N, width)."""


@dataclass(frozen=True, repr=False)
class Result:
    json: Mapping[str, Any]
    """What the command prints with `--json`."""

    @property
    def model(self) -> str:
        return self._get("model")

    @property
    def encoder(self) -> str:
        return self._get("encoder")

    @property
    def feature_set(self) -> str:
        return self._get("feature_set")

    @property
    def report(self) -> str:
        return self._get("report")

    @property
    def metrics(self) -> dict[str, Estimate]:
        from cdnet.mil.statistics import Estimate

        return {name: Estimate(**estimate) for name, estimate in self._get("metrics").items()}

    @property
    def target(self) -> str | None:
        """The label column that the model learnt to predict. None if the model does not record it."""
        return self._get("target")

    @property
    def positive_class(self) -> str | None:
        """The class that sensitivity is about. None if no class is plainly positive."""
        return self._get("positive_class")

    @property
    def slides(self) -> pa.Table:
        return self._table("slides")

    @property
    def predictions(self) -> pa.Table:
        return self._table("predictions")

    @property
    def patients(self) -> pa.Table:
        return self._table("patient_predictions")

    @property
    def flagged(self) -> dict[str, str]:
        """Why not to trust a slide, by its id."""
        return self._get("flagged")

    @property
    def heatmaps(self) -> dict[str, str]:
        """Each slide's folder, by its id."""
        return self._get("heatmaps")

    def __repr__(self) -> str:
        return f"<Result with {', '.join(self.json)}>"

    def _get(self, key: str) -> Any:
        if key not in self.json:
            raise AttributeError(f"This result has no {key}. It has: {', '.join(self.json)}.")
        return self.json[key]

    def _table(self, key: str) -> pa.Table:
        from cdnet.store.tables import read_table
        from cdnet.store.uris import local_path

        return read_table(local_path(self._get(key)))


def run(slides: Sources, labels: Sources, *, encoder: Uri | None = None, **options: Unpack[Options]) -> Result:
    """Tiles, pre-trains unless an `encoder` is given, embeds, trains and tests the classifier, and reports."""
    return _carry_out("run", options, slides=_all(slides), labels=_all(labels), encoders=_all(encoder))


def embed(slides: Sources, encoder: Uri, *, labels: Sources | None = None, **options: Unpack[Options]) -> Result:
    """Stores a feature vector for each tile. The sheet `labels` is read for its `mpp` column."""
    return _carry_out("embed", options, slides=_all(slides), labels=_all(labels), encoders=_all(encoder))


def evaluate(
    features: Uri,
    labels: Sources,
    *,
    features_encoder: str | None = None,
    patch_um: float | None = None,
    **options: Unpack[Options],
) -> Result:
    """Trains and tests the slide classifier on stored features.

    `features_encoder` and `patch_um` say what made the features, if their files do not.
    """
    declared = {"features_encoder": features_encoder, "patch_um": patch_um}
    return _carry_out("evaluate", options, features=os.fspath(features), labels=_all(labels), **declared)


def predict(
    model: Uri | None,
    slides: Sources | None = None,
    *,
    features: Uri | None = None,
    labels: Sources | None = None,
    target: str | None = None,
    features_encoder: str | None = None,
    patch_um: float | None = None,
    **options: Unpack[Options],
) -> Result:
    """Classifies `slides`, or their stored `features`. The sheet `labels` may name patients, labels and scales.

    With None for `model`, it takes the project's model in use, which `target` names if there are several.
    `features_encoder` and `patch_um` are as for `evaluate`.
    """
    if (slides is None) == (features is None):
        raise Refusal("Give either slides or features.")
    source = {"slides": _all(slides)} if features is None else {"features": os.fspath(features)}
    chosen = {"model": None if model is None else os.fspath(model), "target": target}
    declared = {"features_encoder": features_encoder, "patch_um": patch_um}
    return _carry_out("predict", options, labels=_all(labels), **chosen, **source, **declared)


def read_features(feature_set: Uri, slide_id: str) -> Bag:
    """One slide's tiles and their features."""
    from cdnet.artifacts.feature_set import open_features
    from cdnet.artifacts.maps import placed_bag

    features = open_features(os.fspath(feature_set))
    if slide_id not in features.members:
        raise Refusal(f"{feature_set} is not a feature set that holds the slide {slide_id}.")
    return Bag(*placed_bag(features, slide_id))


def _all(sources: Sources | None) -> list[str]:
    if isinstance(sources, str | os.PathLike):
        return [os.fspath(sources)]
    return [] if sources is None else [os.fspath(uri) for uri in sources]


def _carry_out(goal: Goal, options: Options, **inputs: Any) -> Result:
    from cdnet.cli.options import STORE
    from cdnet.cli.session import execute
    from cdnet.cli.terminal import Terminal
    from cdnet.config import DEFAULT_PRESET
    from cdnet.config.settings import flatten, load_settings
    from cdnet.config.written import write_pair
    from cdnet.planning.prepare import prepare
    from cdnet.planning.request import Request

    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{goal}() got an unexpected keyword argument {min(unknown)!r}")
    pairs = [write_pair(key, value) for key, value in flatten(options.get("settings", {}))]
    config = Path(options["config"]) if "config" in options else None
    settings = load_settings(options.get("preset", DEFAULT_PRESET), config, pairs)
    store = os.fspath(options.get("store", STORE))
    for name, value in (inputs | {"store": store}).items():
        if value == "" or (isinstance(value, list) and "" in value) or (name == "slides" and not value):
            raise Refusal(f"`{name}` is empty.")
    with Terminal() as terminal:
        started = prepare(Request(goal, store, settings, project=options.get("project"), **inputs), terminal)
        execute(started)
        return Result(started.result())
