"""Weighing the parts of a model against each other, on their validation predictions."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cdnet.tasks.base import Task

_PULL_TOGETHER = 20.0
"""How strongly shares are pulled towards each other. A few hundred patients cannot tell similar parts apart."""
_PULL_TO_COVARIATES = 2.0
_MIN_SHARE = 0.01


def blend(task: Task, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Returns positive shares, (G,), for a weighted sum of `logits`, (G, B, C)."""
    if len(logits) == 1:
        return np.ones(1)

    def unevenness(shares: Tensor) -> Tensor:
        return _PULL_TOGETHER * (shares - shares.mean()).square().sum()

    # Each part is first calibrated on its own, or the most confident one would count most.
    scales = np.concatenate([_best_shares(task, part[None], truth, unevenness) for part in logits])
    return scales * _best_shares(task, scales[:, None, None] * logits, truth, unevenness)


def add_to_covariates(task: Task, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Returns the shares, (2,), of the features' and the covariates' `logits`, (2, B, C).

    They are pulled towards the covariates alone, so the features must earn their share. Otherwise a small validation
    set could throw away good covariates by chance.
    """

    def distance(shares: Tensor) -> Tensor:
        return _PULL_TO_COVARIATES * (shares[0] ** 2 + (shares[1] - 1) ** 2)

    return _best_shares(task, logits, truth, distance)


def _best_shares(task: Task, logits: np.ndarray, truth: np.ndarray, penalty: Callable[[Tensor], Tensor]) -> np.ndarray:
    from scipy.optimize import minimize

    parts = torch.from_numpy(logits)
    targets, weights = (torch.from_numpy(part).double() for part in task.targets(truth, np.ones(len(truth), bool)))

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        shares = torch.tensor(values, requires_grad=True)
        loss = task.loss(torch.tensordot(shares, parts, 1), targets, weights) + penalty(shares)
        return loss.item(), torch.autograd.grad(loss, shares)[0].numpy()

    return minimize(objective, np.full(len(logits), 1 / len(logits)), jac=True, bounds=[(_MIN_SHARE, None)]).x
