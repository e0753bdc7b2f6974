"""Out-of-distribution detection: a summary of a model's training slides, and a new slide's distance from them.

A slide has two distances from the training patches. The median distance finds a slide that is unusual throughout.
The attention-weighted distance finds a few unusual patches that decide the prediction.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cdnet.errors import Refusal, check_version
from cdnet.mil.bags import evenly_spaced

if TYPE_CHECKING:
    from cdnet.mil.training_bags import TrainingBags

VERSION = 2
MIN_PATIENTS = 5

_FOLDS = 10
_SHRINKAGE = 0.01
_MAX_SLIDES = 2048
_MAX_ROWS = 32_768
_MAX_FEATURES = 1024
_ATTENDED_DRAWS = 256
"""The number of patches that are sampled from one attention map."""
_MIN_DISTANCE = 1e-6

Attended = Callable[[int], np.ndarray]
"""Returns the `attended_patches` of the bag with this index."""


@dataclass(frozen=True)
class Gaussian:
    """A normal distribution of patch features, from which Mahalanobis distances are measured."""

    mean: np.ndarray
    whitening: np.ndarray

    @classmethod
    def from_moments(cls, moments: Sequence[np.ndarray], centre: np.ndarray) -> Self:
        """Fits it to the `_moments` of rows from which `centre` was subtracted."""
        count, total, products = moments
        mean = total / count
        covariance = products / count - np.outer(mean, mean)
        variance = covariance.diagonal()
        # A feature that is constant in training gets a typical variance, or any change in it would be infinitely far.
        ridge = np.where(variance > 1e-9 * variance.max(), variance, variance.mean() or 1.0)
        cholesky = np.linalg.cholesky(covariance + _SHRINKAGE * np.diag(ridge))
        return cls(mean + centre, np.linalg.inv(cholesky).T.astype(np.float32))

    def median_distance(self, rows: np.ndarray) -> float:
        return float(np.median(self._distances(rows)))

    def attended_distance(self, samples: Iterable[np.ndarray]) -> float:
        """Returns the mean distance of the rows of `attended_patches`. With several outputs, it is the largest."""
        return max(float(self._distances(rows).mean()) for rows in samples)

    def _distances(self, rows: np.ndarray) -> np.ndarray:
        pieces = np.array_split(rows, math.ceil(len(rows) / 4096))
        lengths = [np.linalg.norm((piece - self.mean) @ self.whitening, axis=1) for piece in pieces]
        return np.concatenate(lengths).clip(_MIN_DISTANCE)


@dataclass(frozen=True)
class Reference:
    """The training distribution, as it is stored in a model's folder."""

    rows: np.ndarray
    """The size of each training bag, ascending."""
    gaussian: Gaussian
    held_out: np.ndarray
    """For each training patient, the largest median distance of their slides from a Gaussian fitted without them.

    It is empty if there were too few patients.
    """
    held_out_attended: np.ndarray
    """The same for the attended distance. It is also empty in a file of version 1."""
    unjudged: bool
    """Whether the training bags may include patches that were never checked for tissue, such as bare glass."""

    @classmethod
    def fit(cls, bags: "TrainingBags", patients: Mapping[int, str], attended: Attended, unjudged: bool) -> Self:
        """`patients` has the index and the patient of each training bag. Only a few patches of each are read."""
        stride = math.ceil(len(patients) / _MAX_SLIDES)
        used = list(patients)[::stride]
        sizes = bags.sizes[used]
        samples = []
        for index in used:
            rows = evenly_spaced(bags.sizes[index], _MAX_ROWS * stride // len(patients))
            samples.append(_narrow(bags.patches(index, rows)).astype(np.float64))
        centre = np.mean([sample.mean(0) for sample in samples], 0)
        names, patient = np.unique([patients[index] for index in used], return_inverse=True)
        folds = [np.flatnonzero(patient % _FOLDS == fold).tolist() for fold in range(min(_FOLDS, len(names)))]
        moments = []
        for fold in folds:
            moments.append(_moments(np.concatenate([samples[index] for index in fold]) - centre))
        totals = [np.sum(moment, 0) for moment in zip(*moments, strict=True)]
        gaussian = Gaussian.from_moments(totals, centre)
        if len(names) < MIN_PATIENTS:
            return cls(np.sort(sizes), gaussian, np.zeros(0), np.zeros(0), unjudged)

        # Cross-validation: each patient is measured against a Gaussian that was fitted to the other folds.
        medians, of_attended = np.zeros((2, len(names)))
        for fold, fold_moments in zip(folds, moments, strict=True):
            others = Gaussian.from_moments(list(map(np.subtract, totals, fold_moments)), centre)
            for index in fold:
                drawn = (_narrow(bags.patches(used[index], patches)) for patches in attended(used[index]))
                person = patient[index]
                medians[person] = max(medians[person], others.median_distance(samples[index]))
                of_attended[person] = max(of_attended[person], others.attended_distance(drawn))
        return cls(np.sort(sizes), gaussian, np.sort(medians), np.sort(of_attended), unjudged)

    def distance(self, bag: np.ndarray) -> float:
        """Returns the median patch's distance, scaled so that a typical unseen patient has 1."""
        return self.gaussian.median_distance(_narrow(bag)) / float(np.median(self.held_out))

    def attended_distance(self, bag: np.ndarray, attention: np.ndarray) -> float:
        """Returns the attention-weighted distance, scaled so that a typical unseen patient has 1."""
        drawn = (_narrow(bag[patches]) for patches in attended_patches(attention))
        return self.gaussian.attended_distance(drawn) / float(np.median(self.held_out_attended))

    def save(self, path: Path) -> None:
        arrays = {
            "rows": self.rows,
            "held_out": self.held_out,
            "held_out_attended": self.held_out_attended,
            "unjudged": np.array([self.unjudged]),
            **vars(self.gaussian),
        }
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        path.write_bytes(save(arrays, {"version": str(VERSION)}))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "numpy") as file:
                version = int(file.metadata()["version"])
                check_version(path, version, VERSION)
                gaussian = Gaussian(file.get_tensor("mean"), file.get_tensor("whitening"))
                attended = np.zeros(0)
                unjudged = True
                if version > 1:
                    attended = file.get_tensor("held_out_attended")
                    unjudged = file.get_tensor("unjudged").item()
                return cls(file.get_tensor("rows"), gaussian, file.get_tensor("held_out"), attended, unjudged)
        except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
            raise Refusal(f"The model's reference {path} is damaged: {error}") from None


def distance_limit(held_out: np.ndarray, false_alarms: float) -> float:
    """Returns the scaled distance that only the fraction `false_alarms` of new, in-distribution patients exceed.

    It is the upper prediction limit of a log-normal distribution, so it is wider for fewer or more varied patients.
    If the furthest patients show a longer tail than that, the limit is raised by as much as they exceed it.
    """
    from scipy.special import stdtrit

    logs = np.log(held_out)
    n = len(held_out)

    def predicted(tail: float) -> float:
        student_t = stdtrit(n - 1, 1 - tail)
        return math.exp(logs.mean() + student_t * logs.std(ddof=1) * math.sqrt(1 + 1 / n))

    rarest_seen = max(false_alarms, 1 / (n + 1))
    observed = np.quantile(held_out, 1 - rarest_seen, method="weibull")
    limit = max(predicted(false_alarms), observed * predicted(false_alarms) / predicted(rarest_seen))
    return float(limit / np.median(held_out))


def attended_patches(attention: np.ndarray) -> np.ndarray:
    """Returns a row of patch indices for each distinct row of `attention`, (C, N)."""
    return np.unique([_draw(weights) for weights in attention], axis=0)


def _draw(attention: np.ndarray) -> np.ndarray:
    """Samples patch indices in proportion to their attention, at even steps of its cumulative sum."""
    order = np.argsort(attention, kind="stable")
    cumulative = np.cumsum(attention[order], dtype=np.float64)
    steps = (np.arange(_ATTENDED_DRAWS) + 0.5) / _ATTENDED_DRAWS
    return order[np.searchsorted(cumulative, steps * cumulative[-1])]


def _narrow(bag: np.ndarray) -> np.ndarray:
    """Keeps evenly spaced features of a very wide bag, which bounds the size of the covariance matrix."""
    return bag[:, :: math.ceil(bag.shape[1] / _MAX_FEATURES)]


def _moments(rows: np.ndarray) -> list[np.ndarray]:
    """Returns the rows' count, sum and sum of outer products. These add up across folds."""
    return [np.array(len(rows)), rows.sum(0), rows.T @ rows]
