"""An ensemble of trained classifiers: scoring bags with it, saving it and loading it."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cdnet.errors import Refusal, check_version
from cdnet.mil.networks import NETWORKS
from cdnet.mil.networks.base import Layers, MilNetwork, StandardisedBag
from cdnet.mil.networks.dsmil import QUERY

VERSION = 2

Members = np.ndarray | slice
"""Selects some of an ensemble's classifiers."""
_ALL = slice(None)


class BagScore(NamedTuple):
    """An ensemble's output for one bag. The logits are not calibrated."""

    logits: np.ndarray
    """(C,): the mean over the classifiers."""
    attention_spread: float
    """The fraction of the patches that the attention effectively covers."""
    by_member: np.ndarray
    """(K, C): each classifier's logits."""
    attention: np.ndarray
    """(C, N): the mean over the classifiers. It sums to 1 over the patches."""


@dataclass(frozen=True)
class Ensemble:
    """Classifier k has the parameters `weights[k]`, and reads a bag as (bag − `mean[k]`) × `gain[k]`."""

    network: MilNetwork
    weights: Tensor
    mean: Tensor
    gain: Tensor

    def score(self, bag: np.ndarray, members: Members = _ALL) -> BagScore:
        logits = []
        attention = torch.zeros(())
        for layers, standardised in self._batches(bag, members):
            scores = self.network(layers, standardised)
            logits.append(scores.bag)
            attention = attention + scores.attention.sum(0)
        by_member = torch.cat(logits).double().cpu().numpy()
        attention = (attention / len(by_member)).cpu()
        entropy = torch.special.entr(attention).sum(1).min()
        spread = min(1.0, math.exp(entropy) / len(bag))
        return BagScore(by_member.mean(0), spread, by_member, attention.numpy())

    def patch_logits(self, bag: np.ndarray, members: Members = _ALL) -> np.ndarray:
        """Returns (N, C): the mean logits that each patch would get if it were the whole bag."""
        total = torch.zeros(())
        for layers, standardised in self._batches(bag, members):
            total = total + self.network.patch_logits(layers, standardised).sum(0)
        return (total / len(self.mean[members])).cpu().numpy()

    def _batches(self, bag: np.ndarray, members: Members) -> Iterator[tuple[Layers, StandardisedBag]]:
        """Yields the selected classifiers in batches that fit in memory, each with its view of the bag."""
        features = torch.from_numpy(bag).to(self.weights.device)
        indices = torch.from_numpy(np.arange(len(self.weights))[members]).to(features.device)
        for batch in indices.split(self.network.max_batch(features)):
            weights, mean, gain = (part.index_select(0, batch) for part in (self.weights, self.mean, self.gain))
            yield self.network.layers(weights), StandardisedBag(features, mean, gain)

    def save(self, path: Path) -> None:
        tensors = {**self.network.layers(self.weights), "mean": self.mean, "gain": self.gain}
        # The metadata is a single entry, because safetensors would write several in no fixed order.
        about = {"cdnet": json.dumps({"version": VERSION, "classifier": self.network.NAME})}
        save_file({name: tensor.cpu().clone().contiguous() for name, tensor in tensors.items()}, path, about)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata()
            about = json.loads(metadata["cdnet"] if metadata else '{"version": 1, "classifier": "dsmil"}')
            check_version(path, about["version"], VERSION)
            if about["version"] == 1:
                tensors |= _from_version_1(tensors)
            network = NETWORKS[about["classifier"]](tensors["mean"].shape[1], tensors["bag"].shape[2])
            return cls(network, network.flatten(tensors), tensors["mean"], tensors["gain"])
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise Refusal(f"The classifier {path} is missing or damaged: {error}") from None


def _from_version_1(tensors: Layers) -> Layers:
    """Converts a version 1 file. Its layers are transposed, and `first` joins the instance and hidden layers."""
    layers: Layers = {}
    for suffix in ("", "_bias"):
        first = tensors["first" + suffix].mT
        layers["instance" + suffix] = first[..., :-QUERY]
        layers["hidden" + suffix] = first[..., -QUERY:]
        layers["query" + suffix] = tensors["query" + suffix].mT
        layers["bag" + suffix] = tensors["bag" + suffix].mT
    return layers
