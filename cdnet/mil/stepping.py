"""One Adam step, or one validation loss, for those classifiers of an ensemble that may see a bag."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from cdnet.allocator import keep_freed_memory
from cdnet.config.evaluation import MilSettings
from cdnet.cuda_graphs import GraphRecorder
from cdnet.mil.ensemble import Ensemble
from cdnet.mil.network import Layers, Tiles

MemberIndices = tuple[int, ...]

_MOST_RECORDED_TILES = 4096


class _Team(NamedTuple):
    rows: Tensor
    state: list[list[Tensor]]
    """Views of each member's weights, Adam's two moments and its count of steps."""


class Stepper:
    """Changes the ensemble's weights in place. Each classifier has its own Adam state, so none affects another."""

    def __init__(self, ensemble: Ensemble, settings: MilSettings) -> None:
        weights, self._network = ensemble.weights, ensemble.network
        self.lr = weights.new_tensor(settings.lr)
        self.validation_loss = weights.new_zeros(len(weights))
        """Summed by `validate`."""
        self._ensemble, self._decay = ensemble, settings.weight_decay
        self._penalised = self._network.size if settings.decay_attention else self._network.size_without_attention
        self._state = [weights, torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(len(weights))]
        # Memory that goes back to the system after each step costs more in page faults than the step's products.
        keep_freed_memory()
        self._gathered, self._gradients = torch.empty_like(weights), torch.empty_like(weights)
        self._known: dict[MemberIndices, _Team] = {}

    def train(self, members: MemberIndices, bag: Tensor, target: Tensor) -> None:
        for team in self._teams(members, bag):
            self._adam(team.state, self._gradient(team.rows, bag, target, None))

    def validate(self, members: MemberIndices, bag: Tensor, target: Tensor) -> None:
        for team in self._teams(members, bag):
            self._validate(team.rows, bag, target, None)

    def _teams(self, members: MemberIndices, bag: Tensor) -> Iterator[_Team]:
        teams = -(-len(members) // self._network.at_once(bag))
        return (self._team(members[first::teams]) for first in range(teams))

    def _team(self, members: MemberIndices) -> _Team:
        if members not in self._known:
            rows = torch.tensor(members, device=self.lr.device)
            self._known[members] = _Team(rows, [[part[member] for member in members] for part in self._state])
        return self._known[members]

    def _weights(self, rows: Tensor) -> Tensor:
        return torch.index_select(self._ensemble.weights, 0, rows, out=self._gathered[: len(rows)])

    def _losses(self, layers: Layers, rows: Tensor, bag: Tensor, target: Tensor, padding: Tensor | None) -> Tensor:
        mean, gain = self._ensemble.mean.index_select(0, rows), self._ensemble.gain.index_select(0, rows)
        return self._network.loss(self._network(layers, Tiles(bag, mean, gain), padding), target)

    def _validate(self, rows: Tensor, bag: Tensor, target: Tensor, padding: Tensor | None) -> None:
        losses = self._losses(self._network.layers(self._weights(rows)), rows, bag, target, padding)
        self.validation_loss.index_add_(0, rows, losses)

    def _gradient(self, rows: Tensor, bag: Tensor, target: Tensor, padding: Tensor | None) -> Tensor:
        weights = self._weights(rows)
        layers = {name: layer.requires_grad_() for name, layer in self._network.layers(weights).items()}
        parts = torch.autograd.grad(self._losses(layers, rows, bag, target, padding).sum(), [*layers.values()])
        gradients = torch.cat([part.flatten(1) for part in parts], 1, out=self._gradients[: len(rows)])
        gradients[:, : self._penalised].add_(weights[:, : self._penalised], alpha=self._decay)
        return gradients

    def _adam(self, state: Sequence[list[Tensor]], gradients: Tensor) -> None:
        (weights, first, second, steps), (beta1, beta2) = state, self._network.BETAS
        adam(
            *(weights, list(gradients), first, second, [], steps),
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
    rows: Tensor
    bag: Tensor
    target: Tensor
    tiles: Tensor
    replay: Callable[[], object]


class RecordedStepper(Stepper):
    """Replays steps as CUDA graphs, on bags padded to a few sizes: a small step takes longer to launch than to do."""

    def __init__(self, ensemble: Ensemble, settings: MilSettings) -> None:
        super().__init__(ensemble, settings)
        self._recorder = GraphRecorder(self.lr.device)
        self._recordings: dict[tuple[str, int, int], _Recording] = {}
        self._padded = self.lr.new_zeros(_MOST_RECORDED_TILES, ensemble.mean.shape[1])

    def train(self, members: MemberIndices, bag: Tensor, target: Tensor) -> None:
        if not self._replay(self._train, members, bag, target):
            super().train(members, bag, target)

    def validate(self, members: MemberIndices, bag: Tensor, target: Tensor) -> None:
        if not self._replay(self._validate, members, bag, target):
            super().validate(members, bag, target)

    def _train(self, rows: Tensor, bag: Tensor, target: Tensor, padding: Tensor) -> None:
        """`rows` is read on the device, so one recording serves every team of its size."""
        own = [part.index_select(0, rows) for part in self._state]
        self._adam([list(part) for part in own], self._gradient(rows, bag, target, padding))
        for part, changed in zip(self._state, own, strict=True):
            part.index_copy_(0, rows, changed)

    def _replay(self, step: Callable[..., None], members: MemberIndices, bag: Tensor, target: Tensor) -> bool:
        """False for a bag that keeps the GPU busy as it is, and whose recording would hold too much memory."""
        if len(bag) > _MOST_RECORDED_TILES or len(members) > self._network.at_once(bag):
            return False
        rows, unit = self._team(members).rows, max(64, 1 << len(bag).bit_length() >> 2)
        # The name, since the bound method would make a cycle that keeps the graphs alive after the fit.
        key = (step.__name__, len(members), -(-len(bag) // unit) * unit)
        if key not in self._recordings:
            self._recordings[key] = self._record(step, rows.clone(), self._padded[: key[2]], target)
        recording = self._recordings[key]
        recording.rows.copy_(rows)
        recording.bag[: len(bag)] = bag
        recording.target.copy_(target)
        recording.tiles.fill_(len(bag))
        recording.replay()
        return True

    def _record(self, step: Callable[..., None], rows: Tensor, bag: Tensor, target: Tensor) -> _Recording:
        target, tiles = target.clone(), rows.new_ones(())

        def run() -> Tensor:
            step(rows, bag, target, torch.arange(len(bag), device=bag.device) >= tiles)
            return self.validation_loss

        changing = [*self._state, self.validation_loss]
        before = [part.clone() for part in changing]
        replay = self._recorder.record(run)  # runs the step to warm it up
        for part, saved in zip(changing, before, strict=True):
            part.copy_(saved)
        return _Recording(rows, bag, target, tiles, replay)
