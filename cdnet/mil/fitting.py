"""Trains one network for every member of an ensemble. The members take their steps together, on the same batches."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cdnet import hardware
from cdnet.checkpoints import Checkpoints
from cdnet.errors import Refusal
from cdnet.mil.bags import MAX_INSTANCES
from cdnet.mil.batches import Batches
from cdnet.mil.members import Members
from cdnet.mil.networks import NETWORKS
from cdnet.mil.networks.base import Scores
from cdnet.mil.recipes import Recipe
from cdnet.mil.stack import Stack, as_rows
from cdnet.mil.standardisation import Standardisation, means_and_gains, whitened, without_whitening
from cdnet.mil.stepping import RecordedStepper, Step, Stepper, summed_loss
from cdnet.tasks.base import Task

_FINAL_LR_RATIO = 1 / 40
_ADAM_COST_IN_PATCHES = 10
_MIN_PRODUCTS_FOR_THREADS = 10**7
_WHITENING_PATCHES = 8192
_VALIDATION_PATCHES_AT_ONCE = 4096
_SECONDS_BETWEEN_CHECKPOINTS = 60
_SECONDS_WORTH_KEEPING = 5
"""A network that took longer is also saved when it is finished, since an evaluation trains up to four in turn."""


@dataclass(frozen=True)
class Fit:
    stack: Stack
    validation_loss: np.ndarray
    """(epochs, K). A member that stopped early repeats its last value."""


def fit(
    batches: Batches,
    task: Task,
    truth: np.ndarray,
    members: Members,
    recipe: Recipe,
    on_epoch: Callable[[int], None] = lambda done: None,
    checkpoints: Checkpoints | None = None,
) -> Fit:
    """Trains the members, or resumes their training from a checkpoint. The result is the same either way."""
    # Only the bags that some member learns from are shuffled, so test bags cannot change the result.
    used = np.flatnonzero(members.known)
    with torch.random.fork_rng([batches.device] if batches.device.type == "cuda" else []):
        training = _Training(batches, task, truth, members, recipe, used)
        if checkpoints and (data := checkpoints.newest()):
            training.restore(safetensors.torch.load(data))
        started = saved = time.monotonic()
        with _threads_for(training.stack, batches.bags.sizes[used], recipe):
            while not training.is_finished:
                training.run_epoch()
                now = time.monotonic()
                is_worth_keeping = training.is_finished and now - started > _SECONDS_WORTH_KEEPING
                if checkpoints and (is_worth_keeping or now - saved > _SECONDS_BETWEEN_CHECKPOINTS):
                    checkpoints.save(training.snapshot(), training.epoch)
                    saved = now
                on_epoch(training.epoch)
    training.stack.network.eval()
    return Fit(replace(training.stack, weights=training.kept_weights), training.history[: training.epoch].numpy())


class _Training:
    """The state of a training, and its epochs."""

    def __init__(
        self, batches: Batches, task: Task, truth: np.ndarray, members: Members, recipe: Recipe, used: np.ndarray
    ) -> None:
        self._batches = batches
        self._members = members
        self._recipe = recipe
        self._used = used
        self.stack = _untrained(batches, task.outputs, members, recipe, used)
        hardware.note_work(batches.device, self.stack.weights.dtype)
        self._stepper = (RecordedStepper if self.stack.weights.is_cuda else Stepper)(self.stack, task, recipe)
        self._loss = partial(summed_loss, task, self.stack.network.SIGMOID)
        self._targets, self._weights = (self._on_device(part) for part in members.targets(task, truth))
        self._training_weights = self._weights * self._on_device(members.trains)
        self.epoch = 0
        self.kept_weights = self.stack.weights.clone()
        self.history = torch.zeros(recipe.epochs, len(members))

    @property
    def is_finished(self) -> bool:
        return self.epoch == self._recipe.epochs or not self._active.any()

    @property
    def _active(self) -> np.ndarray:
        """(K,): the members that have not stopped early."""
        if not (self.epoch and self._recipe.keep_best_epoch):
            return np.ones(len(self._members), bool)
        return self.epoch - self.history[: self.epoch].numpy().argmin(0) <= self.stack.network.PATIENCE

    def run_epoch(self) -> None:
        active = self._active
        self._train(active)
        losses = self.history[self.epoch]
        losses.copy_(self.history[self.epoch - 1])
        self.stack.network.eval()
        losses[active] = torch.stack([self._validate(member) for member in np.flatnonzero(active).tolist()]).cpu()
        self.epoch += 1
        if not losses.isfinite().all():
            raise Refusal(
                f"The slide classifier's loss is not finite in epoch {self.epoch}. "
                f"Lower mil.lr from {self._recipe.lr:g}."
            )
        is_best = self.history[: self.epoch].numpy().argmin(0) == self.epoch - 1
        kept = np.flatnonzero(is_best | (not self._recipe.keep_best_epoch)).tolist()
        self.kept_weights[kept] = self.stack.weights[kept]

    def _train(self, active: np.ndarray) -> None:
        recipe = self._recipe
        rng = np.random.default_rng([recipe.seed, self.epoch])
        order = rng.permutation(self._used)
        torch.manual_seed(rng.integers(2**63))  # for dropout
        cosine = (1 + math.cos(math.pi * self.epoch / recipe.epochs)) / 2
        self._stepper.lr.fill_(recipe.lr * (_FINAL_LR_RATIO + (1 - _FINAL_LR_RATIO) * cosine))
        self.stack.network.train()
        for indices in np.array_split(order, math.ceil(len(order) / recipe.batch_size)):
            batch = self._batches.take(indices, recipe.sub_bag, rng)
            learns = self._members.trains[:, indices] & active[:, None]
            if learns.any():
                columns = self._on_device(indices)
                labels = (part.index_select(1, columns) for part in (self._targets, self._training_weights))
                self._stepper.train(learns, Step(*batch, *labels))

    def _validate(self, member: int) -> Tensor:
        """Returns the member's loss on all its validation bags together, as Cox's loss needs."""
        most = self._recipe.sub_bag
        sizes = self._batches.bags.sizes.clip(max=most or MAX_INSTANCES)
        own = np.flatnonzero(self._members.validates[member])
        own = own[np.argsort(-sizes[own], kind="stable")]  # Bags of similar sizes need little padding.
        rows = self._on_device(np.array([member]))
        layers = self.stack.layers(self.stack.weights[member, None])
        heads = []
        first = 0
        while first < len(own):
            last = first + max(1, _VALIDATION_PATCHES_AT_ONCE // sizes[own[first]])
            scores = self.stack.run(layers, rows, *self._batches.take(own[first:last], most))
            heads.append(torch.cat([scores.logits, *scores.auxiliary]))
            first = last
        logits, *auxiliary = torch.cat(heads, 1)
        columns = self._on_device(own)
        scores = Scores(logits, torch.empty(0), tuple(auxiliary))
        weights = self._weights[member, columns]
        return self._loss(scores, self._targets[member, columns], weights) / (weights > 0).sum().clamp(min=1)

    def snapshot(self) -> dict[str, Tensor]:
        return {name: part.clone() for name, part in self._state().items()} | {"epoch": torch.tensor(self.epoch)}

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        for name, part in self._state().items():
            part.copy_(snapshot[name])
        self.epoch = int(snapshot["epoch"])

    def _state(self) -> dict[str, Tensor]:
        adam = dict(zip(("weights", "first_moments", "second_moments", "steps"), self._stepper.state, strict=True))
        return adam | {"kept_weights": self.kept_weights, "history": self.history}

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._batches.device)


def _untrained(batches: Batches, outputs: int, members: Members, recipe: Recipe, used: np.ndarray) -> Stack:
    rows = []
    for seed in members.seeds.tolist():
        torch.manual_seed(seed + recipe.seed)
        network = NETWORKS[recipe.network](batches.bags.width, outputs)
        for head in network.HEADS if recipe.batch_size > 1 else ():
            for parameter in network.get_submodule(head).parameters():
                torch.nn.init.zeros_(parameter)
        rows.append(as_rows(network, {name: values[None] for name, values in network.state_dict().items()}))
    statistics = means_and_gains(batches.bags.means, batches.bags.variances, members.trains)
    standardisation = without_whitening(*map(torch.from_numpy, statistics))
    if recipe.whiten:
        sample = batches.take(used, math.ceil(_WHITENING_PATCHES / len(used))).features.cpu()
        standardisation = whitened(standardisation, sample, members.trains[:, used])
    on_device = Standardisation(*(part.to(batches.device) for part in standardisation))
    return Stack(network, torch.cat(rows).to(batches.device), on_device)


@contextmanager
def _threads_for(stack: Stack, sizes: np.ndarray, recipe: Recipe) -> Iterator[None]:
    """Uses one thread for small steps, where coordinating threads costs more than it saves."""
    patches = recipe.batch_size * sizes.clip(max=recipe.sub_bag or MAX_INSTANCES).mean()
    threads = torch.get_num_threads()
    if (patches + _ADAM_COST_IN_PATCHES) * stack.weights.numel() < _MIN_PRODUCTS_FOR_THREADS:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
