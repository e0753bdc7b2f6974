"""A trained model: an ensemble of K members, each of which adds up the logits of G parts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cdnet.mil.linear import Linear
from cdnet.mil.stack import Stack

MODEL = "model"
"""The method that is the model itself. The others are its baselines, under their names in a result."""
MEAN_POOLING, COVARIATES, COLOUR = "mean_pooling", "covariates", "colour"
BASELINES = {MEAN_POOLING: "floor", COVARIATES: "clinical_alone", COLOUR: "colour_alone"}
"""Each linear part is a baseline on its own, under this name."""

Inputs = Mapping[str, np.ndarray]
"""What the linear parts read besides the features, by the part's name."""

Chosen = np.ndarray | slice
"""Selects some of an ensemble's members."""
_ALL = slice(None)
_PATCHES_AT_ONCE = 1024
"""Every member makes copies of the patches that it scores singly. Small copies stay in the processor's cache."""


class BagScore(NamedTuple):
    """An ensemble's output for one bag. The logits are not calibrated."""

    by_part: np.ndarray
    """(G, k, C): the logits of each part of each chosen member."""
    by_member: dict[str, np.ndarray]
    """(k, C) for each method."""
    attention: np.ndarray
    """(C, N): the mean over the members' networks. It sums to 1 over the patches."""

    @property
    def logits(self) -> np.ndarray:
        """(C,): the model's logits."""
        return self.by_member[MODEL].mean(0)

    @property
    def attention_spread(self) -> float:
        """The fraction of the patches that the attention effectively covers."""
        entropy = -(self.attention * np.log(self.attention.clip(1e-30))).sum(1).max()
        return min(1.0, math.exp(entropy) / self.attention.shape[1])


@dataclass(frozen=True)
class Ensemble:
    networks: list[Stack]
    linear: dict[str, Linear]
    """The parts that follow the networks: `MEAN_POOLING`, and `COVARIATES` and `COLOUR` if those are known."""
    shares: dict[str, np.ndarray]
    """For each method, (G, K): the factor by which each member multiplies each part's logits."""

    @property
    def width(self) -> int:
        return self.networks[0].network.width if self.networks else self.linear[MEAN_POOLING].mean.shape[1]

    def score(self, bag: np.ndarray, members: Chosen = _ALL, inputs: Inputs | None = None) -> BagScore:
        """Scores a bag, (N, F). Each of the `inputs` is (D,), and one that is not given counts as average."""
        chosen = self._indices(members)
        scores = [stack.score(bag, chosen) for stack in self.networks]
        linear = self._linear_logits(bag.mean(0, np.float64, keepdims=True), chosen, inputs or {})
        by_part = np.array([logits for logits, _ in scores] + [logits[:, 0] for logits in linear], float)
        by_member = {name: np.einsum("gkc,gk->kc", by_part, shares[:, chosen]) for name, shares in self.shares.items()}
        uniform = np.full((by_part.shape[2], len(bag)), 1 / len(bag), np.float32)
        return BagScore(by_part, by_member, np.mean([attention for _, attention in scores] or [uniform], 0))

    def patch_logits(self, bag: np.ndarray, members: Chosen = _ALL) -> np.ndarray:
        """Returns (N, C): the logits that each patch would get if it were the whole bag of an average patient."""
        chosen = self._indices(members)
        pieces = np.array_split(bag, math.ceil(len(bag) / _PATCHES_AT_ONCE))
        return np.concatenate([self._patch_logits(piece, chosen) for piece in pieces])

    def _patch_logits(self, bag: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        parts = [stack.patch_logits(bag, chosen) for stack in self.networks] + self._linear_logits(bag, chosen, {})
        shares = self.shares[MODEL][:, chosen] / len(chosen)
        return np.einsum("gknc,gk->nc", np.broadcast_arrays(*parts), shares)

    def _indices(self, members: Chosen) -> np.ndarray:
        return np.arange(self.shares[MODEL].shape[1])[members]

    def _linear_logits(self, rows: np.ndarray, chosen: np.ndarray, inputs: Inputs) -> list[np.ndarray]:
        given = {MEAN_POOLING: rows} | {name: vector[None] for name, vector in inputs.items()}
        missing = np.array([[np.nan]])
        return [part.logits(given.get(name, missing), chosen) for name, part in self.linear.items()]
