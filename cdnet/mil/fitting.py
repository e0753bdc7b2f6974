"""Trains the classifiers of every fold and seed together, on one bag at each step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdnet import compute, hardware
from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal
from cdnet.mil.bags import BagList, evenly_spaced
from cdnet.mil.ensemble import Ensemble
from cdnet.mil.networks import NETWORKS
from cdnet.mil.networks.base import MilNetwork
from cdnet.mil.networks.mean_pooling import MeanPooling
from cdnet.mil.stepping import MemberIndices, RecordedStepper, Stepper

_FINAL_LR_RATIO = 1 / 40
_ADAM_COST_IN_PATCHES = 10
_MIN_PRODUCTS_FOR_THREADS = 10**7


class MemberSpec(NamedTuple):
    """One classifier to train: its training and validation bags, as (B,) masks, and the seed of its weights."""

    trains: np.ndarray
    validates: np.ndarray
    seed: int


@dataclass(frozen=True)
class Fit:
    ensemble: Ensemble
    validation_loss: np.ndarray
    """(epochs, K), or (penalties, K) for mean pooling. Each classifier keeps the weights of its lowest loss.

    A classifier that stopped early repeats its last value.
    """


def fit(
    bags: BagList,
    targets: np.ndarray,
    members: Sequence[MemberSpec],
    settings: MilSettings,
    on_epoch: Callable[[], None] = lambda: None,
) -> Fit:
    """Trains the members on `targets`, (B, C). Each gets the weights that it would get if trained alone."""
    network = NETWORKS[settings.classifier](bags[0].shape[1], targets.shape[1])
    if isinstance(network, MeanPooling):
        return _fit_baseline(network, pooled(bags), targets, members)
    with _threads_for(network, bags, len(members)):
        return _fit_by_adam(network, bags, targets, members, settings, on_epoch)


def pooled(bags: BagList) -> np.ndarray:
    """Returns (B, 1, F): each bag's mean, as a bag of one patch."""
    return np.stack([bags[index].mean(0, np.float64, keepdims=True).astype(np.float32) for index in range(len(bags))])


@contextmanager
def _threads_for(network: MilNetwork, bags: BagList, members: int) -> Iterator[None]:
    """Uses one thread for small steps, where coordinating threads costs more than it saves."""
    patches = np.mean([len(bags[index]) for index in evenly_spaced(len(bags), 16)])
    threads = torch.get_num_threads()
    if (patches + _ADAM_COST_IN_PATCHES) * network.size * members < _MIN_PRODUCTS_FOR_THREADS:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _fit_baseline(network: MeanPooling, means: np.ndarray, targets: np.ndarray, members: Sequence[MemberSpec]) -> Fit:
    mean, gain = _standardisation(means, members)
    weights, losses = [], []
    for k, member in enumerate(members):
        standardised = (means[:, 0].astype(float) - mean[k]) * gain[k]
        row, loss = network.regress(standardised, targets, member.trains, member.validates)
        weights.append(row)
        losses.append(loss)
    ensemble = Ensemble(network, torch.stack(weights), torch.from_numpy(mean), torch.from_numpy(gain))
    return Fit(ensemble, np.stack(losses, 1))


def _fit_by_adam(
    network: MilNetwork,
    bags: BagList,
    targets: np.ndarray,
    members: Sequence[MemberSpec],
    settings: MilSettings,
    on_epoch: Callable[[], None],
) -> Fit:
    weights = torch.stack([network.initial_weights(member.seed) for member in members])
    weights = weights.to("cuda" if hardware.count_gpus() else "cpu")
    device = weights.device
    hardware.note_work(device, weights.dtype)
    mean, gain = (torch.from_numpy(part).to(device) for part in _standardisation(bags, members))
    ensemble = Ensemble(network, weights, mean, gain)
    stepper = (RecordedStepper if weights.is_cuda else Stepper)(ensemble, settings)
    load_bag = _loader(bags, device)
    target = list(torch.from_numpy(targets).to(device, torch.float32))
    trains = np.stack([member.trains for member in members], 1)  # (B, K)
    validates = np.stack([member.validates for member in members], 1)

    rng = np.random.default_rng(settings.seed)
    best_weights = weights.clone()
    best_loss = np.full(len(members), np.inf)
    best_epoch = np.zeros(len(members))
    losses = np.zeros(len(members))
    history = []
    for epoch in range(settings.epochs):
        active = epoch - best_epoch <= network.PATIENCE
        if not active.any():
            break
        cosine = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        stepper.lr.fill_(settings.lr * (_FINAL_LR_RATIO + (1 - _FINAL_LR_RATIO) * cosine))
        training = _members_by_bag(trains & active)
        for index in rng.permutation(len(bags)).tolist():
            if training[index]:
                stepper.train(training[index], load_bag(index), target[index])

        total = stepper.validation_loss.zero_()
        for index, validating in enumerate(_members_by_bag(validates & active)):
            if validating:
                stepper.validate(validating, load_bag(index), target[index])
        if not total.isfinite().all():
            raise Refusal(
                f"The slide classifier's loss is not finite in epoch {epoch + 1}. Lower mil.lr from {settings.lr:g}."
            )
        losses = np.where(active, total.cpu().numpy() / validates.sum(0), losses)
        improved = np.flatnonzero(losses < best_loss).tolist()
        best_weights[improved] = weights[improved]
        best_loss[improved] = losses[improved]
        best_epoch[improved] = epoch
        history.append(losses)
        on_epoch()
    return Fit(replace(ensemble, weights=best_weights), np.array(history))


def _members_by_bag(mask: np.ndarray) -> list[MemberIndices]:
    """Converts a (B, K) mask into the indices of each bag's classifiers."""
    return [tuple(compress(count(), row)) for row in mask.tolist()]


def _loader(bags: BagList, device: torch.device) -> Callable[[int], Tensor]:
    """Returns a function that puts a bag on the device. Bags stay on a GPU if it has room for them all."""

    def load(index: int) -> Tensor:
        return torch.from_numpy(bags[index]).to(device)

    if device.type == "cpu":
        return load
    if sum(bags[index].nbytes for index in range(len(bags))) < hardware.free_memory(device) / 3:
        return cache(load)
    compute.fall_back("The features exceed a third of the GPU's memory, so each step copies its bag there.")
    return load


def _standardisation(bags: BagList, members: Sequence[MemberSpec]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each classifier's feature means and 1 / standard deviations, both (K, F).

    They come from its own training bags only, and every bag has the same weight whatever its size.
    """
    trains = np.stack([member.trains for member in members])
    sums, squares = np.zeros((2, len(trains), bags[0].shape[1]))
    for index in np.flatnonzero(trains.any(0)).tolist():
        bag = bags[index]
        sums[trains[:, index]] += bag.mean(0, dtype=np.float64)
        squares[trains[:, index]] += np.einsum("nf,nf->f", bag, bag, dtype=np.float64) / len(bag)
    mean, square = (total / trains.sum(1, keepdims=True) for total in (sums, squares))
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    varies = deviation > 1e-6 * np.abs(mean)  # A feature that is constant in training gets a gain of 0.
    gain = np.divide(1, deviation, out=np.zeros_like(mean), where=varies)
    return mean.astype(np.float32), gain.astype(np.float32)
