"""Weighing the parts of a model against each other, on their validation predictions."""

import numpy as np
import torch

from cdnet.tasks.base import Task

_PULL = 20.0
"""How strongly the shares are pulled towards each other. A few hundred patients cannot tell similar parts apart."""
_MIN_SHARE = 0.01


def blend(task: Task, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Returns the positive shares, (G,), whose weighted sum of `logits`, (G, B, C), has the lowest loss."""
    if len(logits) == 1:
        return np.ones(1)
    # Each part is first calibrated on its own, or the most confident one would count most.
    scales = np.concatenate([_best_shares(task, part[None], truth) for part in logits])
    return scales * _best_shares(task, scales[:, None, None] * logits, truth)


def _best_shares(task: Task, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    from scipy.optimize import minimize

    parts = torch.from_numpy(logits)
    targets, weights = (torch.from_numpy(part).double() for part in task.targets(truth, np.ones(len(truth), bool)))

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        shares = torch.tensor(values, requires_grad=True)
        loss = task.loss(torch.tensordot(shares, parts, 1), targets, weights)
        loss = loss + _PULL * (shares - shares.mean()).square().sum()
        return loss.item(), torch.autograd.grad(loss, shares)[0].numpy()

    return minimize(objective, np.full(len(logits), 1 / len(logits)), jac=True, bounds=[(_MIN_SHARE, None)]).x
