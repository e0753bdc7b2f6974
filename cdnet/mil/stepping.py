"""Training steps, each for one batch of bags and all the members that learn from any of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap
from torch.optim.adam import adam

from cdnet.allocator import keep_freed_memory
from cdnet.cuda_graphs import GraphRecorder
from cdnet.mil.networks.base import Scores
from cdnet.mil.recipes import Recipe
from cdnet.mil.stack import Stack
from cdnet.tasks.base import Task

MemberIndices = tuple[int, ...]

_MAX_RECORDED_PATCHES = 4096
_MAX_CPU_NUMBERS = 2**22
"""A CPU takes a larger batch in pieces, which stay in its cache and need no fresh memory."""


class Step(NamedTuple):
    """The inputs of one step."""

    features: Tensor
    """(B, N, F)."""
    mask: Tensor
    """(B, N)."""
    targets: Tensor
    """(K, B, T)."""
    weights: Tensor
    """(K, B). It is 0 for a bag that the member does not train on."""

    def select(self, bags: np.ndarray) -> "Step":
        if len(bags) == len(self.features):
            return self
        chosen = torch.from_numpy(bags).to(self.features.device)
        return Step(*(part.index_select(axis, chosen) for part, axis in zip(self, (0, 0, 1, 1), strict=True)))


class _ModelBatch(NamedTuple):
    """Members that take a step together."""

    rows: Tensor
    """Their indices in the stack."""
    state: list[list[Tensor]]
    """Views of each one's weights, Adam's two moments and its step count."""


def summed_loss(task: Task, sigmoid: bool, scores: Scores, targets: Tensor, weights: Tensor) -> Tensor:
    """Returns one member's loss, summed over the bags and averaged over the network's heads."""
    heads = (scores.logits, *scores.auxiliary)
    return torch.stack([task.loss(logits, targets, weights, sigmoid) for logits in heads]).mean()


class Stepper:
    """Changes the stack's weights in place. Each member has its own Adam state, so none affects another."""

    def __init__(self, stack: Stack, task: Task, recipe: Recipe) -> None:
        weights = stack.weights
        self.lr = weights.new_tensor(recipe.lr)
        self.state = [weights, torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(len(weights))]
        self._stack = stack
        self._losses = vmap(partial(summed_loss, task, stack.network.SIGMOID))
        self._compares_bags = task.COMPARES_BAGS
        self._decay = weights.new_full(weights.shape[1:], recipe.weight_decay)
        for name, decay in stack.layers(self._decay[None]).items():
            if name.split(".")[0] in stack.network.ATTENTION and not recipe.decay_attention:
                decay.zero_()
        # Returning memory to the system after each step would cost more in page faults than the step itself.
        keep_freed_memory()
        self._gathered = torch.empty_like(weights)
        self._gradients = torch.empty_like(weights)
        self._known: dict[MemberIndices, _ModelBatch] = {}

    def train(self, learns: np.ndarray, step: Step) -> None:
        """`learns`, (K, B), says which members learn from which bags of the step."""
        members = np.flatnonzero(learns.any(1))
        for some in np.array_split(members, math.ceil(len(members) / self._stack.most_members(step.features))):
            # Neighbouring members share an outer fold, so none of them needs that fold's test bags.
            needed = np.flatnonzero(learns[some].any(0))
            batch = self._batch(tuple(some.tolist()))
            self._adam(batch.state, self._gradient(batch.rows, step, self._pieces(step, needed)))

    def _pieces(self, step: Step, bags: np.ndarray) -> Iterator[Step]:
        """Yields these bags of the step, a few at a time. A loss that compares bags needs them all at once."""
        at_once = len(bags)
        if step.features.is_cpu and not self._compares_bags:
            at_once = max(1, _MAX_CPU_NUMBERS // step.features[0].numel())
        return map(step.select, np.array_split(bags, math.ceil(len(bags) / at_once)))

    def _batch(self, members: MemberIndices) -> _ModelBatch:
        if members not in self._known:
            rows = torch.tensor(members, device=self.lr.device)
            state = [[part[member] for member in members] for part in self.state]
            self._known[members] = _ModelBatch(rows, state)
        return self._known[members]

    def _gradient(self, rows: Tensor, step: Step, pieces: Iterable[Step]) -> Tensor:
        """Returns the gradient of these members' losses on the step, added up over its `pieces`."""
        weights = torch.index_select(self._stack.weights, 0, rows, out=self._gathered[: len(rows)])
        layers = {name: layer.requires_grad_() for name, layer in self._stack.layers(weights).items()}
        counts = (step.weights.index_select(0, rows) > 0).sum(1).clamp(min=1)
        gradients = self._gradients[: len(rows)]
        sums = self._stack.layers(gradients).values()
        for number, piece in enumerate(pieces):
            scores = self._stack.run(layers, rows, piece.features, piece.mask)
            losses = self._losses(scores, piece.targets.index_select(0, rows), piece.weights.index_select(0, rows))
            parts = torch.autograd.grad((losses / counts).sum(), [*layers.values()])
            for total, part in zip(sums, parts, strict=True):
                total.add_(part) if number else total.copy_(part)
        return gradients.addcmul_(weights, self._decay)

    def _adam(self, state: Sequence[list[Tensor]], gradients: Tensor) -> None:
        weights, first_moments, second_moments, steps = state
        beta1, beta2 = self._stack.network.BETAS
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
    replay: Callable[[], object]


class RecordedStepper(Stepper):
    """Replays steps as CUDA graphs, because launching a small step's kernels takes longer than running them.

    Bags are padded to a few sizes, so that few graphs are needed.
    """

    def __init__(self, stack: Stack, task: Task, recipe: Recipe) -> None:
        super().__init__(stack, task, recipe)
        self._recorder = GraphRecorder(self.lr.device)
        self._inputs: dict[tuple[int, int], Step] = {}
        self._recordings: dict[tuple[int, int, int], _Recording] = {}

    def train(self, learns: np.ndarray, step: Step) -> None:
        members = tuple(np.flatnonzero(learns.any(1)).tolist())
        bags, patches = step.mask.shape
        # A large batch keeps the GPU busy, and its graph would be too big.
        if bags * patches > _MAX_RECORDED_PATCHES or len(members) > self._stack.most_members(step.features):
            super().train(learns, step)
            return
        multiple = max(64 // bags, 2 ** patches.bit_length() // 4, 1)
        shape = bags, math.ceil(patches / multiple) * multiple
        if shape not in self._inputs:
            features = step.features.new_zeros(*shape, step.features.shape[2])
            self._inputs[shape] = Step(features, step.mask.new_zeros(shape), step.targets.clone(), step.weights.clone())
        inputs = self._inputs[shape]
        inputs.features[:, :patches] = step.features
        inputs.mask.zero_()[:, :patches] = step.mask
        inputs.targets.copy_(step.targets)
        inputs.weights.copy_(step.weights)

        rows = self._batch(members).rows
        key = len(members), *shape
        if key not in self._recordings:
            self._recordings[key] = self._record(rows.clone(), inputs)
        self._recordings[key].rows.copy_(rows)
        self._recordings[key].replay()

    def _record(self, rows: Tensor, step: Step) -> _Recording:
        def run() -> Tensor:
            """Reads `rows` on the device, so that one graph serves any batch of that many members."""
            state = [part.index_select(0, rows) for part in self.state]
            self._adam([list(part) for part in state], self._gradient(rows, step, [step]))
            for part, changed in zip(self.state, state, strict=True):
                part.index_copy_(0, rows, changed)
            return rows

        # Recording runs the step as a warm-up, so its effects are undone afterwards.
        before = [part.clone() for part in self.state]
        replay = self._recorder.record(run)
        for part, saved in zip(self.state, before, strict=True):
            part.copy_(saved)
        return _Recording(rows, replay)
