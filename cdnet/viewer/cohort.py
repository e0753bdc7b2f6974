"""A run's slides as the viewer lists them: how each one ended, and what was predicted for it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cdnet.artifacts.assessment import Assessment, members_of_fold
from cdnet.artifacts.feature_set import Features, feature_set_file, open_features
from cdnet.artifacts.model import CARD, ModelCard
from cdnet.artifacts.scoring import patient_of
from cdnet.config.tiling import TilingSettings
from cdnet.graph import history
from cdnet.graph.children import evaluation_names
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.report.views import view_of
from cdnet.report.views.base import View
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.store import tables
from cdnet.store.edits import Edits, load_edits
from cdnet.store.manifests import StoredFile
from cdnet.store.outputs import Output, Store
from cdnet.store.uris import join, local_path
from cdnet.viewer.once import once

Row = dict[str, Any]


@dataclass
class Entry:
    """One slide of a run."""

    number: int
    """Its place in the run's plan. Addresses hold this number, and never an id or a path."""
    slide: PlannedSlide
    tiling: Row
    """Its row of the slide table. It is empty for imported features."""
    prediction: Row
    """Its row of the predictions table, if it was scored."""
    error: float | None = None
    """A number that is higher for a worse prediction. It needs a label."""
    is_wrong: bool = False

    @property
    def slide_id(self) -> str:
        return self.slide.slide_id

    @property
    def status(self) -> str:
        return self.tiling.get("status", "ok")

    @property
    def patient(self) -> str:
        return patient_of(self.slide) or ""

    @property
    def split(self) -> str:
        """Its split in the predictions or, if it was not scored, in the plan. Cross-validation tests every fold."""
        planned = self.slide.case.side if self.slide.case else ""
        return self.prediction.get("split") or ("test" if planned.startswith("fold") else planned)

    @property
    def label(self) -> str:
        return self.slide.case.label if self.slide.case else ""


class Cohort:
    """Reads the run's tables at once. The features, which may be very large, are opened when a map needs them."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.is_finished = run.finished
        self.outputs = run.result()
        self.scored = self._output_of("predict") or self._output_of("evaluate")
        """The output of the stage that made the predictions, if there is one."""
        self._features_uri = self._relocated(run.plan.features or self.outputs.get("feature_set"))
        self._table_uri = self._relocated(self.outputs.get("slides"))
        if not self._table_uri and self._has_feature_set:
            self._table_uri = self.features.slides_table

        self.report = self._output_of("report").get("report") or self.outputs.get("report")
        self.model = self._relocated(self.scored.get("model"))
        self.card = card = ModelCard.load(self._file(join(self.model, CARD))) if self.model else None
        self.view = view_of(card.task, card.calibration, card.target) if card else None
        tiling = self._rows(self._table_uri)
        predictions = self._rows(self.scored.get("predictions"))
        self.entries = [
            Entry(number, slide, tiling.get(slide.slide_id, {}), predictions.get(slide.slide_id, {}))
            for number, slide in enumerate(run.plan.slides)
        ]
        if self.view:
            _judge_predictions(self.view, self.entries)

    @once
    def features(self) -> Features:
        assert self._features_uri
        self.run.features = open_features(self._features_uri, self.run.store.storage)
        return self.run.features

    @property
    def tiling(self) -> TilingSettings:
        """The settings with which the slides were tiled, which may have been in an earlier run."""
        is_given = self.run.plan.features and self._has_feature_set
        return (self.features.tiling if is_given else None) or self.run.settings.tiling

    @property
    def title(self) -> str:
        return self.view.title if self.view else "Slides"

    def main_score(self, method: str) -> str | None:
        """Returns the task's main metric on the test slides. `method` is `metrics` for the model, or a baseline."""
        if not (self.view and self.scored.get(method)):
            return None
        name = self.view.task.HEADLINE[0]
        return f"{TITLES[name]} {Estimate(**self.scored[method][name])}"

    @once
    def children(self) -> dict[str, str]:
        """The name of each target, or of each row of a study, by the id of the run that evaluated it."""
        names = evaluation_names(self.run.plan)
        started = history.run_ids(self.run.store.storage) if names else []
        return {run_id: name for run_id, name in names.items() if run_id in started}

    def edits(self) -> dict[str, Edits]:
        """Returns the edits that the next run will use, by the slide's id."""
        stored = load_edits(self.run.store.storage, self.run.plan.slides)
        return {name: edits for name, edits in stored.items() if edits.strokes or edits.excluded}

    def edits_of(self, entry: Entry) -> Edits:
        return load_edits(self.run.store.storage, [entry.slide]).get(entry.slide_id, Edits())

    def path_of(self, entry: Entry) -> str | None:
        """Returns where the run found a slide. Imported features have slides only if those were given too."""
        return self.run.plan.slide_paths.get(entry.slide_id) or entry.tiling.get("path") or entry.slide.path or None

    def tile_index_of(self, entry: Entry) -> Output | None:
        """Returns a slide's tile index, even if its store has been moved. `cdnet gc` may have freed it."""
        preview = entry.tiling.get("preview")
        if not (preview and self._table_uri):
            return None
        stored = StoredFile.at(preview)
        return Store(StoredFile.at(self._table_uri).store).find(stored.stage, stored.key)

    def members_for(self, entry: Entry) -> np.ndarray | slice:
        """Selects the classifiers that scored a slide. A prediction uses them all."""
        return members_of_fold(self._member_folds, entry.prediction["fold"]) if self._member_folds else slice(None)

    @once
    def _member_folds(self) -> list[int]:
        uri = self.scored.get("assessment")
        return Assessment.load(self._file(uri)).member_folds if uri else []

    @property
    def _has_feature_set(self) -> bool:
        return bool(self._features_uri and feature_set_file(self._features_uri))

    def _output_of(self, stage: str) -> Mapping[str, Any]:
        result = self.run.recorded(stage)
        return result.results if result else {}

    def _relocated(self, uri: str | None) -> str | None:
        return uri and self.run.relocate(uri)

    def _file(self, uri: str) -> Path:
        return local_path(self.run.require_file(uri))

    def _rows(self, uri: str | None) -> dict[str, Row]:
        if not uri:
            return {}
        table = tables.read_table(self._file(uri))
        return {row["slide_id"]: row for row in table.to_pylist()}


def _judge_predictions(view: View, entries: list[Entry]) -> None:
    """Compares each prediction with its label. In survival that depends on the other slides, so splits stay apart."""
    by_split = defaultdict(list)
    for entry in entries:
        if entry.prediction.get("label") is not None:
            by_split[entry.split].append(entry)
    for labelled in by_split.values():
        errors = view.task.errors([entry.prediction for entry in labelled])
        for entry, error in zip(labelled, errors, strict=True):
            entry.error = error
            entry.is_wrong = view.is_wrong(entry.prediction)
