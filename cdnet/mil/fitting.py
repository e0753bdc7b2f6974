"""Training the classifiers of every fold and seed together, one bag a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal
from cdnet.mil.bags import Bags
from cdnet.mil.dsmil import Dsmil, loss
from cdnet.mil.ensemble import Ensemble

_FINAL_LR_SHARE = 1 / 40


@dataclass(frozen=True)
class Fit:
    ensemble: Ensemble
    validation_loss: np.ndarray
    """(epochs, K). Each classifier's weights are those of its lowest."""


def fit(
    bags: Bags,
    targets: np.ndarray,
    trains: np.ndarray,
    validates: np.ndarray,
    settings: MilSettings,
    on_epoch: Callable[[int], None],
) -> Fit:
    """`targets` is (B, C). `trains` and `validates`, (K, B), say what each classifier may see.

    A step takes one bag and updates only the classifiers that train on it, each with its own Adam
    state, so each ends as it would have alone.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network, generator = Dsmil(bags.width, targets.shape[1]), torch.Generator().manual_seed(settings.seed)
    weights = torch.stack([network.initial(generator) for _ in trains]).to(device)
    mean, gain = (torch.from_numpy(part).to(device) for part in _standardisation(bags, trains))
    target = torch.from_numpy(targets).to(device, torch.float32)
    penalised = network.outside_queries().clamp(min=settings.decay_attention).to(device)
    state = [(row, torch.zeros_like(row), torch.zeros_like(row), row.new_zeros(())) for row in weights]

    def teams(members: np.ndarray) -> dict[int, tuple[list[int], Tensor]]:
        found = {int(bag): np.flatnonzero(members[:, bag]) for bag in np.flatnonzero(members.any(0))}
        return {bag: (team.tolist(), torch.from_numpy(team).to(device)) for bag, team in found.items()}

    def losses(own: Tensor, team: Tensor, bag: int) -> Tensor:
        return loss(network(own, mean[team], gain[team], torch.from_numpy(bags[bag]).to(device)), target[bag])

    training, validation = teams(trains), teams(validates)
    order = np.random.default_rng(settings.seed)
    best, least, history = weights.clone(), torch.full((len(trains),), torch.inf, device=device), []
    for epoch in range(settings.epochs):
        cosine = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        lr = settings.lr * (_FINAL_LR_SHARE + (1 - _FINAL_LR_SHARE) * cosine)
        for bag in order.permutation(list(training)).tolist():
            members, team = training[bag]
            own = weights.index_select(0, team).requires_grad_()
            (gradients,) = torch.autograd.grad(losses(own, team, bag).sum(), own)
            gradients.addcmul_(own.detach(), penalised, value=settings.weight_decay)
            rows, first, second, steps = map(list, zip(*(state[member] for member in members), strict=True))
            adam(
                *(rows, list(gradients), first, second, [], steps),
                fused=True,
                amsgrad=False,
                beta1=0.5,
                beta2=0.9,
                lr=lr,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )

        total = torch.zeros_like(least)
        for bag, (_, team) in validation.items():
            total[team] += losses(weights.index_select(0, team), team, bag)
        if not total.isfinite().all():
            raise Refusal(f"The slide classifier's loss is not finite in epoch {epoch + 1}. Lower mil.lr.")
        better = total < least
        best[better], least[better] = weights[better], total[better]
        history.append(total.cpu().numpy() / validates.sum(1))
        on_epoch(epoch + 1)
    return Fit(Ensemble(network, best, mean, gain), np.array(history))


def _standardisation(bags: Bags, trains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each classifier's mean and 1 / deviation, (K, F), over its own training bags, which weigh alike."""
    sums, squares = np.zeros((2, len(trains), bags.width))
    for index in np.flatnonzero(trains.any(0)):
        bag = bags[index]
        sums[trains[:, index]] += bag.mean(0, dtype=np.float64)
        squares[trains[:, index]] += np.einsum("nf,nf->f", bag, bag, dtype=np.float64) / len(bag)
    mean, square = (total / trains.sum(1, keepdims=True) for total in (sums, squares))
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    varies = deviation > 1e-6 * np.abs(mean)  # a constant feature is ignored, whatever it does later
    gain = np.divide(1, deviation, out=np.zeros_like(mean), where=varies)
    return mean.astype(np.float32), gain.astype(np.float32)
