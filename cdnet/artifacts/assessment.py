"""The assessment: the stored record of a model's test results, which reports and studies read."""

from typing import Any, Self

from pydantic import BaseModel

from cdnet.artifacts import scoring
from cdnet.config.evaluation import Classifier
from cdnet.config.task import Kind
from cdnet.statistics.calibration import Bin
from cdnet.statistics.estimate import Estimate
from cdnet.store.records import Record
from cdnet.store.uris import local_path

FILE = "assessment.json"
_METHODS_IN_RESULTS = ("floor", "colour_alone", "clinical_alone", "features_alone", "site_alone", "site_held_out")

Figures = dict[str, Estimate]


class Comparison(BaseModel):
    """The result of another method on the test slides. Both mappings hold the task's `HEADLINE` metrics."""

    slides: int
    """The number of slides that it scored. A method that needs sites skips the slides that have none."""
    metrics: Figures
    lead: Figures | None
    """The model's score minus this method's, on the same slides. None if their predictions are identical."""


class Site(BaseModel):
    name: str
    patients: dict[str, int]
    """The number in each class or other stratum, over the whole cohort."""
    test_slides: int
    usual: Figures | None
    """The model's in-distribution result on this site's test slides."""
    held_out: Figures | None


class Subgroup(BaseModel):
    """The test slides that have one value in a column of `cohort.subgroups`."""

    name: str
    slides: int
    patients: int
    metrics: Figures


class FeatureMap(BaseModel):
    method: str
    points: dict[str, tuple[float, float]]
    """The point of each slide id. A large cohort is sampled."""


class EditedTests(BaseModel):
    """The test slides that were edited in the viewer, and the same model's score on the test set as it was before."""

    edited: int
    """The number whose tissue was drawn on, and that are not excluded."""
    excluded: int
    unscored: int = 0
    """How many of both kinds have no features without their edits."""
    slides: int = 0
    """The number of slides in the score."""
    without_edits: Estimate | None = None
    """The task's main metric, by slide."""
    problem: str = ""
    """Why there is no score."""


class Assessment(Record):
    """A field that describes training is empty in the assessment of a frozen model on new slides."""

    FORMAT = "assessment"
    VERSION = 2
    task: Kind = "classification"
    classifier: Classifier
    members: int
    member_folds: list[int] = []
    """The outer fold that each member tests; 0 with one held-out set."""
    classes: list[str]
    positive: str | None
    """Of two classes, the one that sensitivity, specificity and `calibration` are about. None if neither is."""
    threshold: float | None = None
    """The probability of `positive` from which the stored model predicts it."""
    test_slides: int
    test_patients: int
    by_slide: Figures
    by_patient: Figures | None
    mixed_patients: int
    """The number of test patients with conflicting labels. `by_patient` omits them, and is None if nobody is left."""
    validation: Figures | None = None
    """The same metrics as `by_slide`, on the validation slides."""
    by_class: dict[str, Figures]
    calibration: list[Bin]
    attention_spread: float
    """The median over test slides."""
    floor: Comparison | None = None
    """The mean-pooling baseline. A model from before 0.4.0 has none to use on new slides."""
    colour_alone: Comparison | None = None
    """A linear model of each slide's colour. It needs features that cdnet 0.4.0 or later made from the slides."""
    clinical_alone: Comparison | None = None
    features_alone: Comparison | None = None
    clinical_over_features: Estimate | None = None
    """The main metric of `clinical_alone` minus that of `features_alone`."""
    subgroups: dict[str, list[Subgroup]] = {}
    site_alone: Comparison | None = None
    site_held_out: Comparison | None = None
    site_held_out_floor: Comparison | None = None
    site_note: str = ""
    """How `site_held_out` was obtained, or why there is none."""
    site_count: int
    sites: list[Site]
    """The largest sites, in descending order of size."""
    feature_map: FeatureMap | None = None
    test_edits: EditedTests | None = None

    @classmethod
    def at(cls, uri: str) -> Self:
        return cls.load(local_path(uri))

    def results(self) -> dict[str, Any]:
        """Returns the metrics as a command's result holds them, leaving out those that do not exist."""
        found = {"metrics": self.by_slide, "patient_metrics": self.by_patient, "validation_metrics": self.validation}
        found |= {name: other.metrics for name in _METHODS_IN_RESULTS if (other := getattr(self, name))}
        found["gain_over_clinical"] = self.clinical_alone.lead if self.clinical_alone else None
        found["gain_over_colour"] = self.colour_alone.lead if self.colour_alone else None
        found["recall"] = {name: figures["sensitivity"] for name, figures in self.by_class.items()}
        results: dict[str, Any] = {name: scoring.as_result(figures) for name, figures in found.items() if figures}
        if self.subgroups:
            results["subgroups"] = self.model_dump(include={"subgroups"})["subgroups"]
        if self.test_edits:
            results["test_edits"] = self.test_edits.model_dump()
        if self.threshold is not None:
            results["threshold"] = self.threshold
        return results | {"task": self.task, "positive_class": self.positive}
