"""Trained classifiers: scoring a bag with some of them, and their file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from cdnet.errors import Refusal
from cdnet.mil.dsmil import Dsmil


class Inspection(NamedTuple):
    """What K classifiers with C outputs make of a bag of N tiles. Logits are not calibrated."""

    logits: np.ndarray
    """(K, C). The ensemble's are their mean."""
    attention: np.ndarray
    """(C, N): the members' mean, which sums to 1 over the tiles."""
    tile_scores: np.ndarray
    """(C, N): the ensemble's logits for a bag of that tile alone."""


@dataclass(frozen=True)
class Ensemble:
    network: Dsmil
    weights: Tensor
    mean: Tensor
    gain: Tensor

    def score(self, bag: np.ndarray, members: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, float]:
        """The members' mean logits, (C,), and the share of the bag that their attention effectively covers."""
        features = torch.from_numpy(bag).to(self.weights.device)
        scores = self.network(self.weights[members], self.mean[members], self.gain[members], features)
        entropy = torch.special.entr(scores.attention.mean(0)).sum(1).min()
        return scores.bag.mean(0).double().cpu().numpy(), min(1.0, math.exp(entropy) / len(bag))

    def inspect(self, bag: np.ndarray, members: np.ndarray | slice = slice(None)) -> Inspection:
        features = torch.from_numpy(bag).to(self.weights.device)
        inputs = (self.weights[members], self.mean[members], self.gain[members], features)
        scores, alone = self.network(*inputs), self.network.tile_scores(*inputs)
        parts = (scores.bag.double(), scores.attention.mean(0), alone.mean(0))
        return Inspection(*(part.cpu().numpy() for part in parts))

    def save(self, path: Path) -> None:
        tensors = {**self.network.layers(self.weights), "mean": self.mean, "gain": self.gain}
        save_file({name: tensor.cpu().clone().contiguous() for name, tensor in tensors.items()}, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            tensors = load_file(path)
            network = Dsmil(tensors["mean"].shape[1], tensors["bag"].shape[1])
            weights = torch.cat([tensors[name].flatten(1) for name in network.shapes], 1)
            return cls(network, weights, tensors["mean"], tensors["gain"])
        except (OSError, SafetensorError, KeyError) as error:
            raise Refusal(f"The classifier {path} is missing or damaged: {error}") from None
