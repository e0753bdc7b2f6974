"""Training and validation steps, each for one bag and the classifiers that use it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from cdnet.allocator import keep_freed_memory
from cdnet.config.evaluation import MilSettings
from cdnet.cuda_graphs import GraphRecorder
from cdnet.mil.ensemble import Ensemble
from cdnet.mil.networks.base import Layers, StandardisedBag

MemberIndices = tuple[int, ...]

_MAX_RECORDED_PATCHES = 4096


class _ModelBatch(NamedTuple):
    """Classifiers that take a step together."""

    rows: Tensor
    """Their indices in the ensemble."""
    state: list[list[Tensor]]
    """Views of each classifier's weights, Adam's two moments and its step count."""


class Stepper:
    """Changes the ensemble's weights in place. Each classifier has its own Adam state, so none affects another."""

    def __init__(self, ensemble: Ensemble, settings: MilSettings) -> None:
        weights = ensemble.weights
        self.lr = weights.new_tensor(settings.lr)
        self.validation_loss = weights.new_zeros(len(weights))
        """(K,): `validate` adds each bag's loss to it."""
        self._ensemble = ensemble
        self._network = ensemble.network
        self._decay = settings.weight_decay
        self._penalised = self._network.size if settings.decay_attention else self._network.size_without_attention
        self._state = [weights, torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(len(weights))]
        # Returning memory to the system after each step would cost more in page faults than the step itself.
        keep_freed_memory()
        self._gathered = torch.empty_like(weights)
        self._gradients = torch.empty_like(weights)
        self._known: dict[MemberIndices, _ModelBatch] = {}

    def train(self, members: MemberIndices, bag: Tensor, target: Tensor) -> None:
        for batch in self._batches(members, bag):
            self._adam(batch.state, self._gradient(batch.rows, bag, target, None))

    def validate(self, members: MemberIndices, bag: Tensor, target: Tensor) -> None:
        for batch in self._batches(members, bag):
            self._validate(batch.rows, bag, target, None)

    def _batches(self, members: MemberIndices, bag: Tensor) -> Iterator[_ModelBatch]:
        """Splits the classifiers into batches that fit in memory."""
        batches = math.ceil(len(members) / self._network.max_batch(bag))
        return (self._batch(members[first::batches]) for first in range(batches))

    def _batch(self, members: MemberIndices) -> _ModelBatch:
        if members not in self._known:
            rows = torch.tensor(members, device=self.lr.device)
            state = [[part[member] for member in members] for part in self._state]
            self._known[members] = _ModelBatch(rows, state)
        return self._known[members]

    def _weights(self, rows: Tensor) -> Tensor:
        return torch.index_select(self._ensemble.weights, 0, rows, out=self._gathered[: len(rows)])

    def _losses(self, layers: Layers, rows: Tensor, bag: Tensor, target: Tensor, padding: Tensor | None) -> Tensor:
        mean = self._ensemble.mean.index_select(0, rows)
        gain = self._ensemble.gain.index_select(0, rows)
        return self._network.loss(self._network(layers, StandardisedBag(bag, mean, gain), padding), target)

    def _validate(self, rows: Tensor, bag: Tensor, target: Tensor, padding: Tensor | None) -> None:
        losses = self._losses(self._network.layers(self._weights(rows)), rows, bag, target, padding)
        self.validation_loss.index_add_(0, rows, losses)

    def _gradient(self, rows: Tensor, bag: Tensor, target: Tensor, padding: Tensor | None) -> Tensor:
        weights = self._weights(rows)
        layers = {name: layer.requires_grad_() for name, layer in self._network.layers(weights).items()}
        loss = self._losses(layers, rows, bag, target, padding).sum()
        parts = torch.autograd.grad(loss, [*layers.values()])
        gradients = torch.cat([part.flatten(1) for part in parts], 1, out=self._gradients[: len(rows)])
        gradients[:, : self._penalised].add_(weights[:, : self._penalised], alpha=self._decay)
        return gradients

    def _adam(self, state: Sequence[list[Tensor]], gradients: Tensor) -> None:
        weights, first_moments, second_moments, steps = state
        beta1, beta2 = self._network.BETAS
        adam(
            weights,
            list(gradients),
            first_moments,
            second_moments,
            [],
            steps,
            fused=True,
            capturable=gradients.is_cuda,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=self.lr,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )


class _Recording(NamedTuple):
    """A CUDA graph, and the tensors from which it reads its inputs."""

    rows: Tensor
    bag: Tensor
    target: Tensor
    patches: Tensor
    replay: Callable[[], object]


class RecordedStepper(Stepper):
    """Replays steps as CUDA graphs, because launching a small step's kernels takes longer than running them.

    Bags are padded to a few sizes, so that few graphs are needed.
    """

    def __init__(self, ensemble: Ensemble, settings: MilSettings) -> None:
        super().__init__(ensemble, settings)
        self._recorder = GraphRecorder(self.lr.device)
        self._recordings: dict[tuple[str, int, int], _Recording] = {}
        self._padded = self.lr.new_zeros(_MAX_RECORDED_PATCHES, ensemble.mean.shape[1])

    def train(self, members: MemberIndices, bag: Tensor, target: Tensor) -> None:
        if not self._replay(self._train, members, bag, target):
            super().train(members, bag, target)

    def validate(self, members: MemberIndices, bag: Tensor, target: Tensor) -> None:
        if not self._replay(self._validate, members, bag, target):
            super().validate(members, bag, target)

    def _train(self, rows: Tensor, bag: Tensor, target: Tensor, padding: Tensor) -> None:
        """Takes a step that reads `rows` on the device, so one graph serves any batch of that many classifiers."""
        state = [part.index_select(0, rows) for part in self._state]
        self._adam([list(part) for part in state], self._gradient(rows, bag, target, padding))
        for part, changed in zip(self._state, state, strict=True):
            part.index_copy_(0, rows, changed)

    def _replay(self, step: Callable[..., None], members: MemberIndices, bag: Tensor, target: Tensor) -> bool:
        """Returns False, and does nothing, for a large bag: it keeps the GPU busy, and its graph would be too big."""
        if len(bag) > _MAX_RECORDED_PATCHES or len(members) > self._network.max_batch(bag):
            return False
        rows = self._batch(members).rows
        multiple = max(64, 2 ** len(bag).bit_length() // 4)
        padded_size = math.ceil(len(bag) / multiple) * multiple
        # A bound method in the key would make a reference cycle that keeps the graphs alive after the fit.
        key = (step.__name__, len(members), padded_size)
        if key not in self._recordings:
            self._recordings[key] = self._record(step, rows.clone(), self._padded[:padded_size], target)
        recording = self._recordings[key]
        recording.rows.copy_(rows)
        recording.bag[: len(bag)] = bag
        recording.target.copy_(target)
        recording.patches.fill_(len(bag))
        recording.replay()
        return True

    def _record(self, step: Callable[..., None], rows: Tensor, bag: Tensor, target: Tensor) -> _Recording:
        target = target.clone()
        patches = rows.new_ones(())

        def run() -> Tensor:
            step(rows, bag, target, torch.arange(len(bag), device=bag.device) >= patches)
            return self.validation_loss

        # Recording runs the step once as a warm-up, so its effects are undone afterwards.
        changing = [*self._state, self.validation_loss]
        before = [part.clone() for part in changing]
        replay = self._recorder.record(run)
        for part, saved in zip(changing, before, strict=True):
            part.copy_(saved)
        return _Recording(rows, bag, target, patches, replay)
