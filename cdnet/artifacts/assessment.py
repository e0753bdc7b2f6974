"""The assessment: the stored record of an evaluation's test results, which reports and studies read."""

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
from cdnet.mil.bags import evenly_spaced
from cdnet.mil.calibration import reported_class
from cdnet.mil.projection import project
from cdnet.statistics.classification import Bin, ScoredSample
from cdnet.statistics.estimate import Estimate
from cdnet.store.records import Record
from cdnet.store.uris import local_path

if TYPE_CHECKING:
    from cdnet.mil.evaluation import Evaluation

FILE = "assessment.json"

_MAX_SITES = 200
_MAX_MAPPED_SLIDES = 1500

Figures = dict[str, Estimate]


class Comparison(BaseModel):
    """The result of another method on the test slides. Both mappings hold `auc` and `accuracy`."""

    slides: int
    """The number of slides that it scored. A method that needs sites skips the slides that have none."""
    metrics: Figures
    lead: Figures | None
    """The model's score minus this method's, on the same slides. None if their predictions are identical."""


class Site(BaseModel):
    name: str
    patients: dict[str, int]
    """The number in each class, over the whole cohort."""
    test_slides: int
    usual: Figures | None
    """The model's in-distribution result on this site's test slides."""
    held_out: Figures | None


class FeatureMap(BaseModel):
    method: str
    points: dict[str, tuple[float, float]]
    """The point of each slide id. A large cohort is sampled."""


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
    """The number of test patients with conflicting labels. `by_patient` omits them, and is None if nobody is left."""
    by_class: dict[str, Figures]
    calibration: list[Bin]
    attention_spread: float
    """The median over test slides."""
    floor: Comparison
    """The mean-pooling baseline."""
    site_alone: Comparison | None
    site_held_out: Comparison | None
    site_held_out_floor: Comparison | None
    site_note: str
    """How `site_held_out` was obtained, or why there is none."""
    site_count: int
    sites: list[Site]
    """The largest sites, in descending order of size."""
    feature_map: FeatureMap | None = None

    @classmethod
    def at(cls, uri: str) -> Self:
        return cls.load(local_path(uri))

    def results(self) -> dict[str, Any]:
        """Returns the metrics as a command's result holds them, leaving out those that do not exist."""
        others = {"floor": self.floor, "site_alone": self.site_alone, "site_held_out": self.site_held_out}
        found = {"metrics": self.by_slide, "patient_metrics": self.by_patient}
        found |= {name: other.metrics for name, other in others.items() if other}
        found["recall"] = {name: figures["sensitivity"] for name, figures in self.by_class.items()}
        results = {name: scoring.as_result(figures) for name, figures in found.items() if figures}
        return results | {"positive_class": self.positive}


def assess(evaluation: "Evaluation", cases: Sequence[Case], patients: pa.Table, settings: MilSettings) -> Assessment:
    classes = evaluation.classes
    positive = reported_class(classes, settings)
    scorer = _Scorer(evaluation, cases)
    tested = _is_scored(evaluation.in_distribution)
    slides = scorer.sample(evaluation.in_distribution, tested)
    people = scoring.tested(patients, classes)
    baseline = scorer.comparison(evaluation.baseline)
    assert baseline
    by_site = defaultdict(list)
    for index, case in enumerate(cases):
        if case.site:
            by_site[normalize_name(case.site)].append(index)
    largest = sorted(by_site, key=lambda site: (-len(by_site[site]), site))[:_MAX_SITES]
    return Assessment(
        classifier=settings.classifier,
        members=len(evaluation.model.fold_of),
        member_folds=evaluation.model.fold_of.tolist(),
        classes=classes,
        positive=None if positive is None else classes[positive],
        test_slides=int(tested.sum()),
        test_patients=len(set(scorer.patients[tested])),
        by_slide=slides.metrics(positive),
        by_patient=people.metrics(positive) if people else None,
        mixed_patients=sum(row["split"] == "test" and not row["label"] for row in patients.to_pylist()),
        by_class={name: slides.class_metrics(index) for index, name in enumerate(classes)},
        calibration=slides.bins(positive),
        attention_spread=float(np.median(evaluation.model.attention_spread[tested])),
        floor=baseline,
        site_alone=scorer.comparison(evaluation.site_alone),
        site_held_out=scorer.comparison(evaluation.site_held_out),
        site_held_out_floor=scorer.comparison(evaluation.site_held_out_baseline),
        site_note=evaluation.site_plan.note,
        site_count=len(by_site),
        sites=[scorer.site(by_site[name]) for name in largest],
        feature_map=_feature_map(evaluation.means, cases),
    )


def _feature_map(means: np.ndarray, cases: Sequence[Case]) -> FeatureMap:
    sample = evenly_spaced(len(cases), _MAX_MAPPED_SLIDES)
    points, method = project(means[sample].astype(float))
    slide_ids = [cases[index].slide_id for index in sample]
    return FeatureMap(method=method, points=dict(zip(slide_ids, points.astype(float).round(3).tolist(), strict=True)))


class _Scorer:
    """Computes an evaluation's metrics on subsets of its slides."""

    def __init__(self, evaluation: "Evaluation", cases: Sequence[Case]) -> None:
        self._evaluation = evaluation
        self._cases = cases
        self.patients = np.array([case.patient for case in cases])

    def sample(self, probabilities: np.ndarray, rows: np.ndarray) -> ScoredSample:
        return ScoredSample(self._evaluation.labels[rows], probabilities[rows], self.patients[rows])

    def comparison(self, probabilities: np.ndarray) -> Comparison | None:
        rows = _is_scored(probabilities)
        if not rows.any():
            return None
        other = self.sample(probabilities, rows)
        lead = None
        if not np.array_equal(probabilities, self._evaluation.in_distribution, equal_nan=True):
            model = self.sample(self._evaluation.in_distribution, rows)
            lead = {"auc": model.minus(other, "auc"), "accuracy": model.minus(other, "accuracy")}
        return Comparison(slides=int(rows.sum()), metrics=other.headline(), lead=lead)

    def site(self, slides: list[int]) -> Site:
        def figures(probabilities: np.ndarray) -> Figures | None:
            rows = np.array(slides)[_is_scored(probabilities[slides])]
            return self.sample(probabilities, rows).headline() if len(rows) else None

        cases = [self._cases[index] for index in slides]
        labelled_patients = {(case.patient, case.label) for case in cases}
        counts = Counter(label for _, label in labelled_patients)
        return Site(
            name=str(cases[0].site),
            patients={name: counts[name] for name in self._evaluation.classes},
            test_slides=int(_is_scored(self._evaluation.in_distribution[slides]).sum()),
            usual=figures(self._evaluation.in_distribution),
            held_out=figures(self._evaluation.site_held_out),
        )


def _is_scored(probabilities: np.ndarray) -> np.ndarray:
    return ~np.isnan(probabilities[:, 0])
