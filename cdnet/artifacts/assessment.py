"""What an evaluation found on its test slides: the record that reports and studies read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from cdnet.artifacts import scoring
from cdnet.cohort.splits import Case
from cdnet.cohort.text import normalize_name
from cdnet.config.evaluation import Classifier, MilSettings
from cdnet.mil.bags import evenly
from cdnet.mil.calibration import reported_class
from cdnet.mil.projection import project
from cdnet.mil.statistics import Bin, Estimate, ScoredSample
from cdnet.store.records import Record
from cdnet.store.uris import local_path

if TYPE_CHECKING:
    from cdnet.mil.evaluation import Evaluation

FILE = "assessment.json"

_MOST_SITES, _MOST_MAPPED = 200, 1500

Figures = dict[str, Estimate]


class Comparison(BaseModel):
    """Another way of scoring the test slides. Both mappings hold `auc` and `accuracy`."""

    slides: int
    """Fewer than were tested if some have no site."""
    metrics: Figures
    lead: Figures | None
    """The usual score minus this one, on the same slides. None if this one is the usual score."""


class Site(BaseModel):
    name: str
    patients: dict[str, int]
    """By class, on all sides of the split."""
    test_slides: int
    usual: Figures | None
    held_out: Figures | None


class FeatureMap(BaseModel):
    method: str
    points: dict[str, tuple[float, float]]
    """By slide id: of all the slides, or of a sample."""


class Assessment(Record):
    FORMAT = "assessment"
    classifier: Classifier
    members: int
    member_folds: list[int]
    """The outer fold that each member tests; 0 with one held-out set."""
    classes: list[str]
    positive: str | None
    """Of two classes, the one that sensitivity, specificity and `calibration` are about. None if neither is."""
    test_slides: int
    test_patients: int
    by_slide: Figures
    by_patient: Figures | None
    mixed_patients: int
    """Test patients whose slides differ in label. They are not in `by_patient`, which is None if that leaves nobody."""
    by_class: dict[str, Figures]
    calibration: list[Bin]
    attention_spread: float
    """The median over test slides."""
    floor: Comparison
    site_alone: Comparison | None
    site_held_out: Comparison | None
    site_held_out_floor: Comparison | None
    site_note: str
    """How `site_held_out` came about, or why there is none."""
    site_count: int
    sites: list[Site]
    """The largest, first."""
    feature_map: FeatureMap | None = None

    @classmethod
    def at(cls, uri: str) -> Self:
        return cls.load(local_path(uri))

    def results(self) -> dict[str, Any]:
        """The figures that a command prints, of those that there are."""
        others = {"floor": self.floor, "site_alone": self.site_alone, "site_held_out": self.site_held_out}
        found = {"metrics": self.by_slide, "patient_metrics": self.by_patient}
        found |= {name: other.metrics for name, other in others.items() if other}
        found["recall"] = {name: figures["sensitivity"] for name, figures in self.by_class.items()}
        results = {name: scoring.as_result(figures) for name, figures in found.items() if figures}
        return results | {"positive_class": self.positive}


def assess(done: "Evaluation", cases: Sequence[Case], patients: pa.Table, settings: MilSettings) -> Assessment:
    classes, positive = done.classes, reported_class(done.classes, settings)
    scores, tested = _Scores(done, cases), _is_scored(done.usual)
    slides, people = scores.sample(done.usual, tested), scoring.tested(patients, classes)
    floor = scores.comparison(done.floor)
    assert floor
    by_site = defaultdict(list)
    for at, case in enumerate(cases):
        if case.site:
            by_site[normalize_name(case.site)].append(at)
    largest = sorted(by_site, key=lambda site: (-len(by_site[site]), site))[:_MOST_SITES]
    return Assessment(
        classifier=settings.classifier,
        members=len(done.model.fit.ensemble.weights),
        member_folds=done.model.round_of.tolist(),
        classes=classes,
        positive=None if positive is None else classes[positive],
        test_slides=int(tested.sum()),
        test_patients=len(set(scores.patients[tested])),
        by_slide=slides.metrics(positive),
        by_patient=people.metrics(positive) if people else None,
        mixed_patients=sum(row["split"] == "test" and not row["label"] for row in patients.to_pylist()),
        by_class={name: slides.class_metrics(at) for at, name in enumerate(classes)},
        calibration=slides.bins(positive),
        attention_spread=float(np.median(done.model.attention_spread[tested])),
        floor=floor,
        site_alone=scores.comparison(done.site_alone),
        site_held_out=scores.comparison(done.site_held_out),
        site_held_out_floor=scores.comparison(done.site_held_out_floor),
        site_note=done.site_plan.note,
        site_count=len(by_site),
        sites=[scores.site(by_site[name]) for name in largest],
        feature_map=_feature_map(done.means, cases),
    )


def _feature_map(means: np.ndarray, cases: Sequence[Case]) -> FeatureMap:
    sample = evenly(len(cases), _MOST_MAPPED)
    points, method = project(means[sample].astype(float))
    placed = zip(sample, points.astype(float).round(3).tolist(), strict=True)
    return FeatureMap(method=method, points={cases[at].slide_id: point for at, point in placed})


class _Scores:
    def __init__(self, done: "Evaluation", cases: Sequence[Case]) -> None:
        self._done, self._cases, self.patients = done, cases, np.array([case.patient for case in cases])

    def sample(self, probabilities: np.ndarray, rows: np.ndarray) -> ScoredSample:
        return ScoredSample(self._done.labels[rows], probabilities[rows], self.patients[rows])

    def comparison(self, probabilities: np.ndarray) -> Comparison | None:
        if not (rows := _is_scored(probabilities)).any():
            return None
        usual, other = self.sample(self._done.usual, rows), self.sample(probabilities, rows)
        is_usual = np.array_equal(probabilities, self._done.usual, equal_nan=True)
        lead = None if is_usual else {"auc": usual.minus(other, "auc"), "accuracy": usual.minus(other, "accuracy")}
        return Comparison(slides=int(rows.sum()), metrics=other.headline(), lead=lead)

    def site(self, slides: list[int]) -> Site:
        def figures(probabilities: np.ndarray) -> Figures | None:
            rows = np.array(slides)[_is_scored(probabilities[slides])]
            return self.sample(probabilities, rows).headline() if len(rows) else None

        cases = [self._cases[at] for at in slides]
        patients = Counter(label for _, label in {(case.patient, case.label) for case in cases})
        return Site(
            name=str(cases[0].site),
            patients={name: patients[name] for name in self._done.classes},
            test_slides=int(_is_scored(self._done.usual[slides]).sum()),
            usual=figures(self._done.usual),
            held_out=figures(self._done.site_held_out),
        )


def _is_scored(probabilities: np.ndarray) -> np.ndarray:
    return ~np.isnan(probabilities[:, 0])
