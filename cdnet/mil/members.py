"""The members of an ensemble: which bags each one trains and validates on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cdnet.mil.folds import OuterFold
from cdnet.tasks.base import Task


@dataclass(frozen=True)
class Members:
    fold_of: np.ndarray
    """(K,): the outer fold that each is trained for."""
    trains: np.ndarray
    """(K, B)."""
    validates: np.ndarray
    """(K, B)."""
    seeds: np.ndarray
    """(K,): the seed of each one's initial weights."""

    @classmethod
    def of(cls, folds: Sequence[OuterFold], repeats: int, seed: int) -> Self:
        """Returns `repeats` members for each validation fold of each outer fold."""
        splits = []
        for number, fold in enumerate(folds):
            for validation in fold.validations:
                splits += [(number, fold.development & ~validation, validation)] * repeats
        fold_of, trains, validates = map(np.array, zip(*splits, strict=True))
        return cls(fold_of, trains, validates, np.random.SeedSequence(seed).generate_state(len(splits)))

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        return type(self)(self.fold_of[chosen], self.trains[chosen], self.validates[chosen], self.seeds[chosen])

    @property
    def known(self) -> np.ndarray:
        """(B,): the bags that any member trains or validates on."""
        return (self.trains | self.validates).any(0)

    def targets(self, task: Task, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns `Task.targets` for each member, (K, B, T) and (K, B), scaled without its test bags."""
        targets, weights = zip(*(task.targets(truth, known) for known in self.trains | self.validates), strict=True)
        return np.array(targets, np.float32), np.array(weights, np.float32)

    def out_of_fold(self, logits: np.ndarray) -> np.ndarray:
        """Reduces (..., K, B, C) to (..., B, C): each bag's mean over the members that validate on it, or else 0."""
        return np.einsum("...kbc,kb->...bc", logits, self.validates / np.maximum(1, self.validates.sum(0)))
