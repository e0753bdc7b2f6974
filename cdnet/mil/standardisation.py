"""Standardising features. Each member of an ensemble has its own statistics, from its own training bags only."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_DIRECTIONS = 32
_MAX_DEVIATIONS_FROM_ZERO = 100


class Standardisation(NamedTuple):
    """The statistics of K members or, without their first axis, of one."""

    mean: Tensor
    """(K, F)."""
    gain: Tensor
    """(K, F): one over the standard deviation, or 0 for a feature that is constant in training."""
    directions: Tensor
    """(K, R, F): the principal directions that whitening damps. R is 0 without whitening."""
    damping: Tensor
    """(K, R): the fraction that is removed along each direction."""

    def apply(self, features: Tensor) -> Tensor:
        """Standardises (..., F) for one member."""
        features = (features - self.mean).mul_(self.gain)
        if len(self.damping):
            features -= self._damped_part(features)
        return features

    def fold_into(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the linear layer that gives for raw features what one member's layer gives for standardised ones."""
        if len(self.damping):
            weight = weight - self._damped_part(weight)
        weight = weight * self.gain
        return weight, bias - weight @ self.mean

    @property
    def is_near_zero(self) -> bool:
        """Whether `fold_into` is precise. It subtracts the mean after the products, where a large one would cancel."""
        return bool((self.mean * self.gain).abs().max() < _MAX_DEVIATIONS_FROM_ZERO)

    def select(self, members: Tensor) -> "Standardisation":
        return Standardisation(*(part.index_select(0, members) for part in self))

    def _damped_part(self, vectors: Tensor) -> Tensor:
        return vectors @ self.directions.mT @ (self.damping[:, None] * self.directions)


def means_and_gains(means: np.ndarray, variances: np.ndarray, trains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns both as (K, F), from each bag's own means and variances, (B, F). Every bag has the same weight.

    `trains`, (K, B), marks each member's training bags. A value of NaN is missing, and is skipped.
    """
    mean, gain = np.zeros((2, len(trains), means.shape[1]))
    for member, own in enumerate(trains):
        known = np.maximum(1, np.isfinite(means[own]).sum(0))
        mean[member] = np.nansum(means[own], 0) / known
        deviation = np.sqrt(np.nansum((means[own] - mean[member]) ** 2 + variances[own], 0) / known)
        np.divide(1, deviation, out=gain[member], where=deviation > 1e-6 * np.abs(mean[member]))
    return mean.astype(np.float32), gain.astype(np.float32)


def without_whitening(mean: Tensor, gain: Tensor) -> Standardisation:
    members, width = mean.shape
    return Standardisation(mean, gain, mean.new_zeros(members, 0, width), mean.new_zeros(members, 0))


def whitened(plain: Standardisation, sample: Tensor, trains: np.ndarray) -> Standardisation:
    """Also damps the directions of most variance, which would otherwise be learnt long before the others.

    `sample`, (B, n, F), holds a few patches of each bag.
    """
    members = []
    for mean, gain, own in zip(plain.mean, plain.gain, trains, strict=True):
        rows = (sample[torch.from_numpy(own)].flatten(0, 1) - mean) * gain
        rank = min(_DIRECTIONS, sample.shape[2])
        # Rows of zeros give a tiny cohort as many directions as any other.
        _, singular, directions = torch.svd_lowrank(torch.nn.functional.pad(rows, (0, 0, 0, rank)), rank, niter=4)
        variance = singular**2 / len(rows)
        kept = ((variance[-1] + 1) / (variance + 1)).sqrt()
        before = rows.square().mean(0).sum()
        after = before - (variance * (1 - kept**2)).sum()
        members.append((mean, gain * (before / after).sqrt().nan_to_num(1), directions.T, 1 - kept))
    return Standardisation(*map(torch.stack, zip(*members, strict=True)))
