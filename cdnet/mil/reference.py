"""What a model's training slides were like, so that a slide unlike them can be told."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cdnet.errors import Refusal, check_version
from cdnet.mil.bags import BagList, evenly

VERSION = 1
FEWEST_PATIENTS = 5

_FOLDS = 10
_SHRINKAGE = 0.01
_TAIL_INDEX = 4
_MOST_SLIDES, _MOST_ROWS, _MOST_FEATURES = 2048, 32_768, 1024


@dataclass(frozen=True)
class Gaussian:
    """Of tile features. Distances from it are Mahalanobis's."""

    mean: np.ndarray
    whitening: np.ndarray

    @classmethod
    def of(cls, count: np.ndarray, total: np.ndarray, products: np.ndarray) -> Self:
        mean = total / count
        covariance = products / count - np.outer(mean, mean)
        variance = covariance.diagonal()
        # A feature that is constant in training gets a typical variance, or any change in it would be infinitely far.
        floor = np.where(variance > 1e-9 * variance.max(), variance, variance.mean() or 1.0)
        return cls(mean, np.linalg.inv(np.linalg.cholesky(covariance + _SHRINKAGE * np.diag(floor))).T)

    def distance(self, rows: np.ndarray) -> float:
        """That of the median tile, so that a few folds or bubbles do not count."""
        pieces = np.array_split(rows, math.ceil(len(rows) / 4096))
        lengths = [np.linalg.norm((piece - self.mean) @ self.whitening, axis=1) for piece in pieces]
        return max(float(np.median(np.concatenate(lengths))), 1e-6)


@dataclass(frozen=True)
class Reference:
    rows: np.ndarray
    """The size of each training bag, ascending."""
    gaussian: Gaussian
    held_out: np.ndarray
    """For each training patient, its furthest slide's distance from a Gaussian that was fitted without that patient.

    Empty if there were too few patients.
    """

    @classmethod
    def fit(cls, bags: BagList, patients: Sequence[str]) -> Self:
        every = math.ceil(len(bags) / _MOST_SLIDES)
        sizes, samples = [], []
        for at in range(0, len(bags), every):
            sizes.append(len(bag := bags[at]))
            samples.append(_sample(bag, _MOST_ROWS * every // len(bags)))
        centre = np.mean([sample.mean(0) for sample in samples], 0)
        samples = [sample - centre for sample in samples]
        names, patient = np.unique(patients[::every], return_inverse=True)
        folds = [np.flatnonzero(patient % _FOLDS == fold) for fold in range(min(_FOLDS, len(names)))]
        moments = [_moments(np.concatenate([samples[at] for at in fold])) for fold in folds]
        whole = [np.sum(part, 0) for part in zip(*moments, strict=True)]

        held_out = np.zeros(len(names) if len(names) >= FEWEST_PATIENTS else 0)
        for fold, own in zip(folds, moments, strict=True) if len(held_out) else ():
            others = Gaussian.of(*(total - part for total, part in zip(whole, own, strict=True)))
            np.maximum.at(held_out, patient[fold], [others.distance(samples[at]) for at in fold])
        fitted = Gaussian.of(*whole)
        gaussian = Gaussian(fitted.mean + centre, fitted.whitening.astype(np.float32))
        return cls(np.sort(sizes), gaussian, np.sort(held_out))

    def distance(self, bag: np.ndarray) -> float:
        """1 for a typical patient whom the reference has not seen."""
        return self.gaussian.distance(_narrow(bag)) / float(np.median(self.held_out))

    def distance_limit(self, false_alarms: float) -> float:
        """What only that share of new patients from the same cohort pass.

        It is the held-out patients' own quantile. If they are too few to show it, it is extrapolated from the furthest
        of them along a Pareto tail, since a small cohort often lacks the odd patient that the next one has.
        """
        beyond = max(1, 1 / (false_alarms * (len(self.held_out) + 1))) ** (1 / _TAIL_INDEX)
        return float(beyond * np.quantile(self.held_out, 1 - false_alarms, method="weibull") / np.median(self.held_out))

    def save(self, path: Path) -> None:
        arrays = {"rows": self.rows, "held_out": self.held_out, **vars(self.gaussian)}
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        path.write_bytes(save(arrays, {"version": str(VERSION)}))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "numpy") as file:
                check_version(path, int(file.metadata()["version"]), VERSION)
                gaussian = Gaussian(file.get_tensor("mean"), file.get_tensor("whitening"))
                return cls(file.get_tensor("rows"), gaussian, file.get_tensor("held_out"))
        except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
            raise Refusal(f"The model's reference {path} is damaged: {error}") from None


def _narrow(bag: np.ndarray) -> np.ndarray:
    return bag[:, :: math.ceil(bag.shape[1] / _MOST_FEATURES)]


def _sample(bag: np.ndarray, most: int) -> np.ndarray:
    return _narrow(bag)[evenly(len(bag), most)].astype(np.float64)


def _moments(rows: np.ndarray) -> list[np.ndarray]:
    return [np.array(len(rows)), rows.sum(0), rows.T @ rows]
