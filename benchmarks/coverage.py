"""How often each kind of 95% confidence interval covers the truth, in simulated test sets.

    python -m benchmarks.coverage
    python -m benchmarks.coverage --patients 500 --repeats 400 --tasks survival

Each column is a scenario: one or several slides a patient, even or skewed outcomes, and a weak or a strong model.
A star marks a cell outside 93 to 98%. The true values are computed without cdnet, on a very large sample.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn import metrics

from cdnet.statistics.classification import ClassificationSample
from cdnet.statistics.estimate import Estimate
from cdnet.statistics.ordinal import OrdinalSample
from cdnet.statistics.regression import RegressionSample
from cdnet.statistics.sample import Sample
from cdnet.statistics.survival import SurvivalSample, kaplan_meier

TARGET = (93, 98)
POPULATION = 200_000
SLIDE_CORRELATION = 0.6
MODEL_CORRELATION = 0.8
RIVAL_STRENGTH = 0.85


class Scenario(NamedTuple):
    several_slides: bool
    skewed: bool
    strong: bool

    def __str__(self) -> str:
        return " ".join(words[chosen] for words, chosen in zip(WORDS, self, strict=True))


WORDS = (("one", "several"), ("even", "skewed"), ("weak", "strong"))
SCENARIOS = [Scenario(*choices) for choices in itertools.product((False, True), repeat=3)]


class Cohort:
    """Simulated patients with one slide each, or with one to four."""

    def __init__(self, scenario: Scenario, patients: int, rng: np.random.Generator) -> None:
        self.scenario, self.size, self.rng = scenario, patients, rng
        self.patient = np.arange(patients).repeat(rng.integers(1, 5, patients) if scenario.several_slides else 1)

    def noises(self, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns two models' standard normal errors. They are correlated between the models and within a patient."""
        shared = self.rng.normal(size=(2, self.size, *shape))[:, self.patient]
        a, b = mix(shared, self.rng.normal(size=shared.shape), SLIDE_CORRELATION**0.5)
        return a, mix(a, b, MODEL_CORRELATION)


def mix(signal: np.ndarray, noise: np.ndarray, correlation: float) -> np.ndarray:
    return correlation * signal + (1 - correlation**2) ** 0.5 * noise


class Simulation:
    """One task. `draw` returns the arguments of `sample` for a model, and for a weaker rival on the same slides."""

    sample: type[Sample]
    compared: tuple[str, ...]
    """The metrics whose paired differences are checked."""
    checked: tuple[str, ...] | None = None
    """The metrics whose own intervals are checked, if not all."""

    def draw(self, cohort: Cohort) -> list[tuple]:
        raise NotImplementedError

    def true_values(self, arguments: tuple) -> dict[str, float]:
        raise NotImplementedError

    def truth(self, scenario: Scenario, population: int) -> dict[str, float]:
        cohort = Cohort(scenario._replace(several_slides=False), population, np.random.default_rng(0))
        model, rival = (self.true_values(arguments) for arguments in self.draw(cohort))
        return model | {f"{name} difference": model[name] - rival[name] for name in self.compared}

    def estimates(self, cohort: Cohort) -> Iterator[tuple[str, Estimate]]:
        model, rival = (self.sample(*arguments) for arguments in self.draw(cohort))
        yield from model.metrics(self.checked).items()
        yield from ((f"{name} difference", model.minus(rival, name)) for name in self.compared)


@dataclass
class Classes(Simulation):
    """Calibrated probabilities, with an AUC of about 0.7 or 0.95. `confidence` above 1 makes them too extreme."""

    skewed_shares: tuple[float, ...]
    confidence: float = 1
    sample = ClassificationSample
    compared = ("auc", "accuracy")

    def draw(self, cohort: Cohort) -> list[tuple]:
        classes = len(self.skewed_shares)
        shares = np.array(self.skewed_shares) if cohort.scenario.skewed else np.full(classes, 1 / classes)
        labels = cohort.rng.choice(classes, cohort.size, p=shares)[cohort.patient]
        drawn = []
        for noise, strength in zip(cohort.noises(classes), (1, RIVAL_STRENGTH), strict=True):
            distance = strength * (1.65 if cohort.scenario.strong else 0.55)
            evidence = distance * (distance * np.eye(classes)[labels] + noise)
            probabilities = softmax(self.confidence * (evidence + np.log(shares)), 1)
            drawn.append((labels, probabilities, cohort.patient, evidence.argmax(1), 1))
        return drawn

    def true_values(self, arguments: tuple) -> dict[str, float]:
        labels, probabilities, _, predicted, positive = arguments
        is_binary = probabilities.shape[1] == 2
        classes = [positive] if is_binary else range(probabilities.shape[1])
        tables = metrics.multilabel_confusion_matrix(labels, predicted, labels=classes)
        tn, fp, fn, tp = tables.reshape(-1, 4).T
        subject = np.full_like(labels, positive) if is_binary else predicted
        forecast = probabilities[np.arange(len(labels)), subject]
        gaps = np.bincount((10 * forecast).astype(int).clip(0, 9), (labels == subject) - forecast) / len(labels)
        return {
            "auc": np.mean([metrics.roc_auc_score(labels == c, probabilities[:, c]) for c in classes]),
            "average_precision": np.mean(
                [metrics.average_precision_score(labels == c, probabilities[:, c]) for c in classes]
            ),
            "accuracy": np.mean(labels == predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
            "sensitivity": np.mean(tp / (tp + fn)),
            "specificity": np.mean(tn / (tn + fp)),
            "ppv": np.mean(tp / (tp + fp)),
            "npv": np.mean(tn / (tn + fn)),
            "calibration_error": 0 if self.confidence == 1 else np.abs(gaps).sum(),
        }


class Overconfident(Classes):
    compared = ()
    checked = ("calibration_error",)


class Grades(Simulation):
    """Four grades, with a kappa of about 0.4 or 0.85. The other metrics are those of classes."""

    sample = OrdinalSample
    compared = checked = ("kappa", "mae")

    def draw(self, cohort: Cohort) -> list[tuple]:
        borders = [0, 0.67, 1.4] if cohort.scenario.skewed else [-0.67, 0, 0.67]
        severity = cohort.rng.normal(size=cohort.size)[cohort.patient]
        labels = np.searchsorted(borders, severity)
        correlation = 0.93 if cohort.scenario.strong else 0.45
        scores = (mix(severity, *pair) for pair in zip(cohort.noises(), (correlation, correlation - 0.04), strict=True))
        grades = (np.searchsorted(borders, score) for score in scores)
        return [(labels, np.eye(4)[predicted], cohort.patient, predicted) for predicted in grades]

    def true_values(self, arguments: tuple) -> dict[str, float]:
        labels, _, _, predicted = arguments
        kappa = metrics.cohen_kappa_score(labels, predicted, weights="quadratic")
        return {"kappa": kappa, "mae": metrics.mean_absolute_error(labels, predicted)}


class Numbers(Simulation):
    """Normal or log-normal numbers, with a correlation of about 0.4 or 0.9."""

    sample = RegressionSample
    compared = ("pearson_r", "mae")

    def draw(self, cohort: Cohort) -> list[tuple]:
        truth = cohort.rng.normal(size=cohort.size)[cohort.patient]
        correlation = 0.9 if cohort.scenario.strong else 0.4
        pairs = zip(cohort.noises(), (correlation, correlation - 0.04), strict=True)
        predictions = [r * mix(truth, noise, r) for noise, r in pairs]
        if cohort.scenario.skewed:
            truth, *predictions = np.exp(np.array([truth, *predictions]) / 2)
        return [(truth, predicted, cohort.patient) for predicted in predictions]

    def true_values(self, arguments: tuple) -> dict[str, float]:
        truth, predicted, _ = arguments
        return {
            "pearson_r": np.corrcoef(truth, predicted)[0, 1],
            "mae": metrics.mean_absolute_error(truth, predicted),
            "r2": metrics.r2_score(truth, predicted),
            "mae_of_median": np.abs(truth - np.median(truth)).mean(),
        }


class Survival(Simulation):
    """Proportional hazards, with a C-index of about 0.6 or 0.8. Events are seen in about 65% or 20% of patients."""

    sample = SurvivalSample
    compared = ("c_index",)
    CURVE_AT = (0.1, 0.5, 0.9)
    """The Kaplan-Meier curve is checked at these quantiles of the observed times. It always has one row a patient."""

    def outcomes(self, cohort: Cohort) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each patient's standardised risk, time of the event, and end of the follow-up."""
        risk = cohort.rng.normal(size=cohort.size)
        times = cohort.rng.exponential(np.exp(-risk * (1.8 if cohort.scenario.strong else 0.5)))
        return risk, times, cohort.rng.exponential(0.2 if cohort.scenario.skewed else 2, cohort.size)

    def draw(self, cohort: Cohort) -> list[tuple]:
        risk, times, ends = (values[cohort.patient] for values in self.outcomes(cohort))
        pairs = zip(cohort.noises(), (0.9, 0.8), strict=True)
        return [(np.minimum(times, ends), times <= ends, mix(risk, *pair), cohort.patient) for pair in pairs]

    def true_values(self, arguments: tuple) -> dict[str, float]:
        """Harrell's C is the share of concordant pairs among those that can be compared, here of random pairs."""
        times, events, risks, _ = arguments
        first, second = np.random.default_rng(0).integers(len(times), size=(2, 20 * len(times)))
        comparable = events[first] & (times[first] < times[second])
        return {"c_index": np.mean((risks[first] > risks[second])[comparable])}

    def truth(self, scenario: Scenario, population: int) -> dict[str, float]:
        _, times, ends = self.outcomes(Cohort(scenario, population, np.random.default_rng(0)))
        self.moments = {f"survival at {q:.0%} of times": np.quantile(np.minimum(times, ends), q) for q in self.CURVE_AT}
        return super().truth(scenario, population) | {name: np.mean(times > at) for name, at in self.moments.items()}

    def estimates(self, cohort: Cohort) -> Iterator[tuple[str, Estimate]]:
        yield from super().estimates(cohort)
        _, times, ends = self.outcomes(cohort)
        steps, *curve = kaplan_meier(np.minimum(times, ends), times <= ends)
        for name, at in self.moments.items():
            yield name, Estimate(*(values[np.searchsorted(steps, at, "right") - 1] for values in curve))


TASKS: dict[str, Simulation] = {
    "two-classes": Classes((0.85, 0.15)),
    "three-classes": Classes((0.6, 0.3, 0.1)),
    "overconfident": Overconfident((0.85, 0.15), confidence=2),
    "grades": Grades(),
    "numbers": Numbers(),
    "survival": Survival(),
}


def coverage(
    task: Simulation, scenario: Scenario, patients: int, repeats: int, seed: int = 1, population: int = POPULATION
) -> dict[str, float]:
    """Returns the percentage of each kind of interval that covers the truth, among those that are defined."""
    truth, rng = task.truth(scenario, population), np.random.default_rng([seed, *scenario])
    covered = defaultdict(list)
    for _ in range(repeats):
        for name, found in task.estimates(Cohort(scenario, patients, rng)):
            if found.value is not None:
                covered[name].append(found.low <= truth[name] <= found.high)
    return {name: 100 * np.mean(hits) for name, hits in covered.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()

    print("| Task | Interval |", " | ".join(map(str, SCENARIOS)), "|")
    print("|---" * (2 + len(SCENARIOS)) + "|")
    cells = []
    for task in options.tasks:
        columns = [coverage(TASKS[task], each, options.patients, options.repeats, options.seed) for each in SCENARIOS]
        for name in columns[0]:
            row = [round(column[name], 1) for column in columns]
            texts = (f"{cell}{'' if TARGET[0] <= cell <= TARGET[1] else '*'}" for cell in row)
            print(f"| {task} | {name} |", " | ".join(texts), "|", flush=True)
            cells += row
    below, above = sum(cell < TARGET[0] for cell in cells), sum(cell > TARGET[1] for cell in cells)
    error = 100 * (0.95 * 0.05 / options.repeats) ** 0.5
    print(
        f"\nOf {len(cells)} cells, {below} are below the target and {above} above.",
        f"A cell's standard error is {error:.1f}.",
    )


if __name__ == "__main__":
    main()
