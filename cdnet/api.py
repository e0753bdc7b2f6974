"""The Python functions. The command of each one's name calls it, and exits with the message of its `Refusal`.

The rest of the package is imported only when it is needed, so that `import cdnet` and `cdnet --help` are instant.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

from cdnet.errors import Refusal
from cdnet.events import Listener

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from cdnet.config.variants import Vary
    from cdnet.graph.order import Command
    from cdnet.planning.request import Request
    from cdnet.statistics.estimate import Estimate

    _Export = Callable[[Request, Listener], dict[str, Any]]

Uri = str | os.PathLike[str]
Sources = Uri | Iterable[Uri]
_SLIDES_OR_FEATURES = "Give either slides (--slides) or features (--features)."


class Options(TypedDict, total=False):
    store: Uri
    project: str
    preset: str
    config: Uri
    settings: Mapping[str, Any] | Iterable[str]
    """What `--set` takes, as `{"mil.epochs": 20}` or `["mil.epochs=20"]`."""
    dry_run: bool
    listener: Listener
    """Is given progress and messages, which otherwise go to standard error."""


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
    def out(self) -> str:
        """The folder that holds the results under readable names."""
        return self._get("out")

    @property
    def metrics(self) -> dict[str, Estimate]:
        return self._estimates("metrics")

    @property
    def validation_metrics(self) -> dict[str, Estimate]:
        """The same metrics on the validation folds. Compare settings on these, and not on the test set."""
        return self._estimates("validation_metrics")

    @property
    def targets(self) -> dict[str, Result]:
        """The result of each target, by its name."""
        if "targets" not in self.json and self.json.get("target"):
            return {self.json["target"]: self}
        return {name: Result(own) for name, own in self._get("targets").items()}

    @property
    def target(self) -> str | None:
        """The label column that the model learnt to predict. None if the model does not record it."""
        return self._get("target")

    @property
    def positive_class(self) -> str | None:
        """The positive class, or None if no class is clearly that."""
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
            hint = " Each target has its own result, in `targets`." if "targets" in self.json else ""
            raise AttributeError(f"This result has no {key}. It has: {', '.join(self.json)}.{hint}")
        return self.json[key]

    def _estimates(self, key: str) -> dict[str, Estimate]:
        from cdnet.statistics.estimate import Estimate

        return {name: Estimate(**estimate) for name, estimate in self._get(key).items()}

    def _table(self, key: str) -> pa.Table:
        from cdnet.store.tables import read_table
        from cdnet.store.uris import local_path

        return read_table(local_path(self._get(key)))


def run(
    slides: Sources, labels: Sources, *, encoder: Uri | None = None, out: Uri | None = None, **options: Unpack[Options]
) -> Result:
    """Tiles, pre-trains unless an `encoder` is given, embeds, trains and tests the classifier, and reports.

    `out` is a folder or a bucket's prefix that gets the results under readable names.
    """
    return _carry_out("run", options, slides=slides, labels=labels, encoder=encoder, out=out)


def tile(
    slides: Sources, *, labels: Sources | None = None, out: Uri | None = None, **options: Unpack[Options]
) -> Result:
    """Finds the tissue on each slide, and indexes its tiles. The sheet `labels` is read for its `mpp` column."""
    return _carry_out("tile", options, slides=slides, labels=labels, out=out)


def pretrain(slides: Sources, *, labels: Sources | None = None, **options: Unpack[Options]) -> Result:
    """Pre-trains an encoder. With `labels`, it uses only the training patients."""
    return _carry_out("pretrain", options, slides=slides, labels=labels)


def embed(slides: Sources, encoder: Sources, *, labels: Sources | None = None, **options: Unpack[Options]) -> Result:
    """Stores a feature vector for each patch. The sheet `labels` is read for its `mpp` column."""
    return _carry_out("embed", options, slides=slides, labels=labels, encoder=encoder)


def study(
    slides: Sources | None = None,
    labels: Sources | None = None,
    *,
    features: Uri | None = None,
    encoder: Iterable[str] = (),
    table: str | None = None,
    vary: Vary = (),
    features_encoder: str | None = None,
    patch_um: float | None = None,
    out: Uri | None = None,
    **options: Unpack[Options],
) -> Result:
    """Compares encoders and the slide classifier's settings on one cohort and one split.

    `vary` gives the values of `mil` settings to try, as `{"mil.lr": [1e-4, 1e-3]}`. It also works on stored `features`.
    Without `encoder`, `vary` or `features`, the rows are the encoders of the paper's `table`.
    """
    from cdnet.config.study import choose

    if (slides is None) == (features is None):
        raise Refusal(_SLIDES_OR_FEATURES)
    if not labels:
        raise Refusal("A study needs `labels` (--labels).")
    names = [encoder] if isinstance(encoder, str) else list(encoder)
    chosen = choose(table, options.get("preset"), names, has_other_rows=bool(vary or features))
    options["preset"] = chosen.preset
    inputs = {"slides": slides, "features": features, "features_encoder": features_encoder, "patch_um": patch_um}
    rows = {"encoder": chosen.encoders, "table": chosen.table, "vary": vary}
    return _carry_out("study", options, **inputs, **rows, labels=labels, out=out)


def evaluate(
    features: Uri,
    labels: Sources,
    *,
    slides: Sources | None = None,
    features_encoder: str | None = None,
    patch_um: float | None = None,
    out: Uri | None = None,
    **options: Unpack[Options],
) -> Result:
    """Trains and tests the slide classifier on stored features.

    `features_encoder` and `patch_um` say what made the features, if their files do not.
    With `slides`, the report has heat maps of imported features too.
    """
    declared = {"features_encoder": features_encoder, "patch_um": patch_um}
    return _carry_out("evaluate", options, features=features, labels=labels, slides=slides, out=out, **declared)


def predict(
    model: Uri | None,
    slides: Sources | None = None,
    *,
    features: Uri | None = None,
    labels: Sources | None = None,
    target: str | None = None,
    features_encoder: str | None = None,
    patch_um: float | None = None,
    out: Uri | None = None,
    **options: Unpack[Options],
) -> Result:
    """Classifies `slides`, or their stored `features`. The sheet `labels` may name patients, labels and scales.

    With both, the features are classified and their heat maps are drawn on the slides.
    With None for `model`, it takes the project's model in use, which `target` names if there are several.
    `features_encoder` and `patch_um` are as for `evaluate`.
    """
    if slides is None and features is None:
        raise Refusal(_SLIDES_OR_FEATURES)
    if features is not None and options.get("dry_run"):
        raise Refusal("--dry-run estimates tiling and embedding, and --features needs neither.")
    inputs = {"slides": slides, "features": features, "labels": labels, "model": model, "target": target}
    return _carry_out("predict", options, **inputs, features_encoder=features_encoder, patch_um=patch_um, out=out)


def export_outlines(slides: Sources, *, out: Uri, labels: Sources | None = None, **options: Unpack[Options]) -> Result:
    """Writes each slide's tissue outlines to `out`, as SLIDE_ID.geojson. It never replaces an edited file."""
    from cdnet.operations.outlines import export_outlines

    return _carry_out("tile", options, partial(export_outlines, out=os.fspath(out)), slides=slides, labels=labels)


def export_patches(
    slides: Sources | None = None,
    *,
    out: Uri,
    scale: str | float | None = None,
    encoder: Uri | None = None,
    features: Uri | None = None,
    format: str = "png",
    labels: Sources | None = None,
    **options: Unpack[Options],
) -> Result:
    """Writes patches to `out` as `png` or `jpeg` pictures, with a table.

    The grid comes from a `scale` such as `"20x"` or 0.5, from an `encoder`, or from a set of stored `features`.
    """
    from cdnet.operations.patches import export_patches

    export = partial(
        export_patches,
        out=os.fspath(out),
        format_=format,
        encoder=None if encoder is None else os.fspath(encoder),
        scale=None if scale is None else str(scale),
    )
    return _carry_out("tile", options, export, slides=slides, features=features, labels=labels)


def read_features(feature_set: Uri, slide_id: str) -> Bag:
    """Returns one slide's patches and their features."""
    from cdnet.artifacts.feature_set import open_features
    from cdnet.artifacts.maps import placed_bag

    features = open_features(os.fspath(feature_set))
    if slide_id not in features.members:
        raise Refusal(f"{feature_set} is not a feature set, or has no slide {slide_id!r}.")
    return Bag(*placed_bag(features, slide_id))


def _carry_out(command: Command, options: Options, export: _Export | None = None, /, **inputs: Any) -> Result:
    """Carries out a command, or else an export that starts from that command's request."""
    from cdnet.operations.commands import carry_out, make_request
    from cdnet.terminal import Terminal

    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{command}() got an unexpected keyword argument {min(unknown)!r}")
    listener = options.pop("listener", None)
    dry = options.pop("dry_run", False)
    out = inputs.pop("out", None)
    request = make_request(command, **options, **inputs)
    if export and dry:
        raise Refusal("An export has no dry run.")
    operation = export or partial(carry_out, dry=dry, out=None if out is None else os.fspath(out))
    if listener:
        return Result(operation(request, listener))
    with Terminal() as terminal:
        return Result(operation(request, terminal))
