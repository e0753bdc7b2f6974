"""How classes are shown."""

from collections.abc import Callable, Sequence

import numpy as np

from cdnet.config.cohort import DEFAULT_TARGET
from cdnet.report.tile_map import PatchScores
from cdnet.report.views.base import View
from cdnet.statistics.classification import precision_recall_curve, roc_curve
from cdnet.statistics.estimate import TITLES
from cdnet.tasks.base import Row
from cdnet.wording import format_probability

_MAX_NAMED = 4
_OF_ONE_CLASS = ("average_precision", "sensitivity", "specificity", "ppv", "npv")

Curve = tuple[np.ndarray, np.ndarray]


class ClassificationView(View):
    WORST_FIRST = (
        "Misclassified slides come first, starting with the most confident error. "
        "Correct predictions follow, starting with the least confident."
    )
    WHY_UNDEFINED = "At least one class has no test slides."

    @property
    def title(self) -> str:
        classes = self.task.classes
        names = " vs ".join(classes) if len(classes) <= _MAX_NAMED else f"{len(classes)} classes"
        return names if self.target == DEFAULT_TARGET else f"{self.target}: {names}"

    @property
    def purpose(self) -> str:
        return "classifies whole-slide images. It assigns one of its classes even to a slide that shows none of them"

    @property
    def calibration_method(self) -> str:
        return f"Temperature scaling (T = {1 / self.calibration.scale:.2f})"

    @property
    def decision_rule(self) -> str:
        classes, cutoffs = self.task.classes, self.calibration.cutoffs
        if positive := self.task.positive_class:
            threshold = cutoffs[classes.index(positive)] if cutoffs else 0.5
            rule = f"The class {positive} is predicted if its probability is above {threshold:.3g}."
            return f"{rule} {self._threshold_choice}"
        if cutoffs:
            return (
                "Each class's probability is divided by its share of the training set, and the highest is predicted. "
                "This gives rare classes equal weight (mil.balance_classes)."
            )
        return "The most probable class is predicted."

    @property
    def _threshold_choice(self) -> str:
        for name in ("sensitivity", "specificity"):
            if wanted := getattr(self.task.settings, name):
                return f"This threshold was fixed on the validation slides, for a {name} of {wanted:g} (task.{name})."
        if self.calibration.positive is not None:
            return "The probabilities are centred where sensitivity + specificity was highest on the validation slides."
        if self.calibration.cutoffs:
            return (
                "This threshold is that class's share of the training set, which gives both classes equal weight "
                "(mil.balance_classes)."
            )
        return "This is the default threshold: task.sensitivity or task.specificity sets another in training."

    @property
    def metric_titles(self) -> dict[str, str]:
        titles = {name: TITLES[name] for name in ("auc", "accuracy", "balanced_accuracy")}
        if positive := self.task.positive_class:
            titles |= {name: f"{TITLES[name]} for {positive}" for name in _OF_ONE_CLASS}
        elif len(self.task.classes) > 2:
            titles |= {name: f"{TITLES[name]}, mean over classes" for name in _OF_ONE_CLASS}
        return titles | {"calibration_error": "Expected calibration error"}

    def roc_curves(self, tested: Sequence[Row]) -> dict[str, Curve]:
        return self._curves(roc_curve, tested)

    def precision_recall_curves(self, tested: Sequence[Row]) -> dict[str, Curve]:
        return self._curves(precision_recall_curve, tested)

    def _curves(self, curve: Callable[[np.ndarray, np.ndarray], Curve], tested: Sequence[Row]) -> dict[str, Curve]:
        """Returns the positive class's curve, or else each class's. A curve needs slides of the class and others."""
        curves = {}
        for name in [self.task.positive_class] if self.task.positive_class else self.task.classes:
            is_member = np.array([row["label"] == name for row in tested])
            if is_member.any() and not is_member.all():
                curves[name] = curve(np.array([row[f"p_{name}"] for row in tested]), is_member)
        return curves

    @property
    def output_names(self) -> list[str | None]:
        positive = self.calibration.positive
        return list(self.task.classes) if positive is None else [self.task.classes[positive]]

    def patch_scores(self, logits: np.ndarray, predicted: str | float) -> PatchScores:
        """A model with one output always shows that output's class."""
        classes = self.task.classes
        shown = str(predicted if predicted in self.output_names else self.output_names[0])
        probabilities = self.task.probabilities(self.calibration, logits)
        return PatchScores(
            title=f"Probability of {shown}",
            values=probabilities[:, classes.index(shown)],
            limits=(0, 1),
            ends=("0", "1"),
            describe=format_probability,
            columns={f"p_{name}": column for name, column in zip(classes, probabilities.T, strict=True)},
            shown_class=shown,
            classes=classes,
            class_of_patch=[classes[index] for index in probabilities.argmax(1)],
        )
