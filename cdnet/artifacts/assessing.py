"""Computes an assessment from predictions, for a new model's test set or for a frozen model's new slides."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from cdnet.artifacts import scoring
from cdnet.artifacts.assessment import Assessment, Comparison, FeatureMap, Figures, Site, Subgroup
from cdnet.artifacts.model import ModelCard
from cdnet.cohort.text import normalize_name
from cdnet.config.selection import is_number
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.mil.bags import evenly_spaced
from cdnet.mil.projection import project
from cdnet.statistics.classification import ClassificationSample
from cdnet.statistics.sample import Sample
from cdnet.tasks.base import Task
from cdnet.tasks.predictions import Predictions

_MAX_GROUPS = 200
_MAX_NUMBERS_AS_GROUPS = 10
_MAX_MAPPED_SLIDES = 1500


class Assessor:
    """Computes metrics on subsets of labelled slides. The `model` has predictions for the test slides only."""

    def __init__(self, task: Task, slides: Sequence[PlannedSlide], model: Predictions) -> None:
        self._task = task
        self._slides = slides
        self._cases = [slide.case for slide in slides if slide.case]
        self._labels = np.array([case.label for case in self._cases])
        self._patients = np.array([case.patient for case in self._cases])
        self._model = model

    def assess(
        self,
        card: ModelCard,
        others: Mapping[str, Predictions],
        patients: pa.Table,
        attention_spread: np.ndarray,
        subgroups: Sequence[str],
    ) -> Assessment:
        """`others` are the other methods' test predictions, by their field's name. `patients` is that table."""
        task = self._task
        tested = self._model.is_scored
        sample = self.sample(self._model)
        people = scoring.tested(patients, task)
        found = Assessment(
            task=task.settings.kind,
            classifier=task.mil.classifier,
            members=card.members,
            classes=list(task.classes),
            positive=task.positive_class,
            threshold=card.threshold,
            test_slides=int(tested.sum()),
            test_patients=len(set(self._patients[tested])),
            by_slide=sample.metrics(),
            by_patient=people.metrics() if people else None,
            mixed_patients=sum(row["split"] == "test" and row["label"] is None for row in patients.to_pylist()),
            by_class={},
            calibration=[],
            attention_spread=float(np.median(attention_spread[tested])),
            subgroups={column: self._subgroups(column) for column in subgroups},
            site_count=len({normalize_name(case.site) for case in self._cases if case.site}),
            sites=self._sites(others.get("site_held_out")),
        )
        if isinstance(sample, ClassificationSample):
            found.by_class = {name: sample.class_metrics(index) for index, name in enumerate(task.classes)}
            found.calibration = sample.bins()
        for name, predictions in others.items():
            setattr(found, name, self._comparison(predictions))
        if "clinical_alone" in others:
            clinical, features = (self.sample(others[name]) for name in ("clinical_alone", "features_alone"))
            found.clinical_over_features = clinical.minus(features, task.metric)
        return found

    def sample(self, predictions: Predictions, rows: np.ndarray | None = None) -> Sample:
        """Returns the sample of these rows or, by default, of all that have a prediction."""
        rows = predictions.is_scored if rows is None else rows
        columns = self._task.columns(self._labels[rows].tolist(), predictions[rows])
        return self._task.sample(pa.table(columns | {"patient_id": self._patients[rows].tolist()}))

    def _headline(self, predictions: Predictions | None, among: Sequence[int]) -> Figures | None:
        if predictions is None:
            return None
        rows = np.array(among)[predictions[among].is_scored]
        return self.sample(predictions, rows).metrics(self._task.HEADLINE) if len(rows) else None

    def _comparison(self, predictions: Predictions) -> Comparison | None:
        rows = predictions.is_scored
        if not rows.any():
            return None
        other = self.sample(predictions)
        lead = None
        if not np.array_equal(predictions.values, self._model.values, equal_nan=True):
            model = self.sample(self._model, rows)
            lead = {metric: model.minus(other, metric) for metric in self._task.HEADLINE}
        return Comparison(slides=int(rows.sum()), metrics=other.metrics(self._task.HEADLINE), lead=lead)

    def _sites(self, held_out: Predictions | None) -> list[Site]:
        strata, names = strata_of(self._task, self._labels.tolist())
        sites = []
        for rows in _largest([normalize_name(case.site or "") for case in self._cases]).values():
            counts = Counter(stratum for _, stratum in {(self._patients[row], strata[row]) for row in rows})
            site = Site(
                name=str(self._cases[rows[0]].site),
                patients={name: counts[name] for name in names},
                test_slides=int(self._model[rows].is_scored.sum()),
                usual=self._headline(self._model, rows),
                held_out=self._headline(held_out, rows),
            )
            sites.append(site)
        return sites

    def _subgroups(self, column: str) -> list[Subgroup]:
        names = _subgroup_names([slide.clinical.get(column) for slide in self._slides])
        groups = _largest(np.where(self._model.is_scored, names, "").tolist())
        return [
            Subgroup(name=name, slides=len(rows), patients=len(set(self._patients[rows])), metrics=metrics)
            for name, rows in sorted(groups.items())
            if (metrics := self._headline(self._model, rows))
        ]


def strata_of(task: Task, labels: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns each label's class or other stratum, and all the strata in their natural order."""
    try:
        strata = task.strata(labels)
    except Refusal:  # New slides may be too alike to divide.
        strata = ["in all"] * len(labels)
    order = np.lexsort(task.truth(labels).reshape(len(labels), -1).T)
    return strata, list(task.classes or dict.fromkeys(strata[index] for index in order))


def feature_map(means: np.ndarray, slides: Sequence[PlannedSlide]) -> FeatureMap:
    sample = evenly_spaced(len(slides), _MAX_MAPPED_SLIDES)
    points, method = project(means[sample].astype(float))
    slide_ids = [slides[index].slide_id for index in sample]
    return FeatureMap(method=method, points=dict(zip(slide_ids, points.astype(float).round(3).tolist(), strict=True)))


def _largest(names: Sequence[str]) -> dict[str, list[int]]:
    """Returns the rows of each name that is not empty, for the commonest names only and with those first."""
    rows = defaultdict(list)
    for index, name in enumerate(names):
        if name:
            rows[name].append(index)
    return {name: rows[name] for name in sorted(rows, key=lambda name: (-len(rows[name]), name))[:_MAX_GROUPS]}


def _subgroup_names(values: Sequence[str | None]) -> list[str]:
    """Returns each slide's subgroup. A column of many numbers, such as age, is divided at its median."""
    given = [value for value in values if value is not None]
    names = {value: value for value in given}
    if len(names) > _MAX_NUMBERS_AS_GROUPS and all(map(is_number, names)):
        median = np.median(np.array(given, float))
        names = {value: f"{'≤' if float(value) <= median else '>'} {median:g}" for value in names}
    return ["(missing)" if value is None else names[value] for value in values]
