"""Linear models with an L2 penalty, on one vector for each bag: its mean features, its covariates or its colour."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from cdnet.mil.members import Members
from cdnet.mil.standardisation import means_and_gains
from cdnet.tasks.base import Task

PENALTIES = np.geomspace(1e4, 1e-1, 11)
_CLEARLY_WORSE = 1.0
"""A rise in the summed validation loss, from its lowest value, that ends the search for a penalty."""
_CURVATURE = 0.25
"""Roughly the second derivative of a loss. It only affects how fast the solver converges."""


@dataclass(frozen=True)
class Linear:
    """K members. Member k's logits are ((x − `mean[k]`) × `gain[k]`) @ `weight[k]` + `bias[k]`."""

    mean: np.ndarray
    gain: np.ndarray
    weight: np.ndarray
    """(K, F, C)."""
    bias: np.ndarray

    def logits(self, rows: np.ndarray, members: np.ndarray) -> np.ndarray:
        """Returns (k, n, C) for `rows`, (n, F). A missing value counts as the member's mean."""
        rows = np.broadcast_to(rows, (len(rows), self.mean.shape[1]))
        is_known = ~np.isnan(rows)
        weight = self.gain[members, :, None].astype(float) * self.weight[members]
        of_means = is_known @ (self.mean[members, :, None] * weight)
        return np.where(is_known, rows, 0) @ weight - of_means + self.bias[members, None]


def fit_linear(rows: np.ndarray, task: Task, truth: np.ndarray, members: Members) -> tuple[Linear, np.ndarray]:
    """Returns the models, and their lowest validation losses, (K,).

    The members of an outer fold share a penalty. It is lowered for as long as their validation loss falls.
    """
    mean, gain = means_and_gains(rows.astype(float), np.zeros(rows.shape), members.trains)
    targets, weights = (torch.from_numpy(part).double() for part in members.targets(task, truth))

    def path(k: int) -> Iterator[tuple[np.ndarray, float]]:
        trains, validates = members.trains[k], members.validates[k]
        x = np.column_stack([_standardised(rows, mean[k], gain[k]), np.ones(len(rows))])
        for solution in _solutions(x[trains], task, targets[k, trains], weights[k, trains]):
            logits = torch.from_numpy(x[validates] @ solution)
            yield solution, task.loss(logits, targets[k, validates], weights[k, validates]).item()

    best = np.zeros((len(members), rows.shape[1] + 1, task.outputs), np.float32)
    lowest = np.full(len(members), np.inf)
    # NumPy and SciPy each bring a BLAS, and the idle one's threads spin while the other works.
    with threadpool_limits(1):
        for fold in np.unique(members.fold_of):
            own = np.flatnonzero(members.fold_of == fold)
            for steps in zip(*map(path, own.tolist()), strict=True):
                solutions, losses = zip(*steps, strict=True)
                if sum(losses) < lowest[own].sum():
                    best[own], lowest[own] = solutions, losses
                elif sum(losses) > lowest[own].sum() + _CLEARLY_WORSE:
                    break
    return Linear(mean, gain, best[:, :-1], best[:, -1]), lowest / members.validates.sum(1)


def _standardised(rows: np.ndarray, mean: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(rows), 0, (rows - mean) * gain)


def _solutions(x: np.ndarray, task: Task, targets: torch.Tensor, weights: torch.Tensor) -> Iterator[np.ndarray]:
    """Yields the best weights, (F + 1, C), at each penalty. The last column of `x` is for the bias, which has none.

    It solves in the basis of the principal components, scaled so that the problem is nearly round.
    """
    from scipy.optimize import minimize

    left, singular, right = np.linalg.svd(x[:, :-1], full_matrices=False)
    components = np.column_stack([left * singular, x[:, -1]])
    sizes = np.square(components).sum(0)[:, None]
    is_penalised = (np.arange(len(sizes)) < len(singular))[:, None]

    def objective(flat: np.ndarray, scale: np.ndarray, penalty: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = flat.reshape(-1, task.outputs) * scale
        logits = torch.from_numpy(components @ coefficients).requires_grad_()
        loss = task.loss(logits, targets, weights)
        gradient = components.T @ torch.autograd.grad(loss, logits)[0].numpy() + penalty * coefficients
        return loss.item() + (penalty * coefficients**2).sum() / 2, (gradient * scale).ravel()

    best = np.zeros((len(sizes), task.outputs))
    for strength in PENALTIES:
        penalty = strength * is_penalised
        scale = (_CURVATURE * sizes + penalty) ** -0.5
        found = minimize(objective, (best / scale).ravel(), (scale, penalty), "L-BFGS-B", True, options={"gtol": 3e-3})
        best = found.x.reshape(best.shape) * scale
        yield np.vstack([right.T @ best[:-1], best[-1]])
