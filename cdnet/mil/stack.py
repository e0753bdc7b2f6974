"""K copies of one network that run together, each with its own weights and its own standardisation."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call, vmap
from torch.overrides import TorchFunctionMode

from cdnet.mil.networks.base import MilNetwork, Scores
from cdnet.mil.standardisation import Standardisation

Layers = dict[str, Tensor]
"""Parameters by their name in the network, each with a first axis for the members."""

_MAX_CPU_ACTIVATIONS = 2**20
_MAX_GPU_ACTIVATIONS = 2**27
_MAX_NUMBERS_TO_STANDARDISE = 2**20
"""For a larger batch on a CPU, the standardisation is folded into the weights, which saves each member a copy."""
_ONE_CALL_AT_A_TIME = threading.Lock()
"""`functional_call` puts the weights into the shared network while it runs, and heat maps are drawn in threads."""


@dataclass(frozen=True)
class Stack:
    network: MilNetwork
    """Gives the architecture. Its own parameters are not used."""
    weights: Tensor
    """(K, P). With a row for each member, selecting some takes one gather, and updating them one Adam call."""
    standardisation: Standardisation

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: parameter.shape for name, parameter in self.network.named_parameters()}

    def layers(self, weights: Tensor) -> Layers:
        """Splits some members' `weights` into a view for each parameter.

        A row holds each matrix transposed, which is the layout in which batched products use it and give its gradient.
        """
        parts = weights.split([shape.numel() for shape in self.shapes.values()], 1)
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: _transposed(part.unflatten(1, shape[::-1])) for (name, shape), part in named}

    def run(self, layers: Layers, members: Tensor, features: Tensor, mask: Tensor) -> Scores:
        """Scores a batch of bags with the members whose `layers` are given. Each result gains an axis for them."""
        is_large = features.is_cpu and features.numel() > _MAX_NUMBERS_TO_STANDARDISE
        chosen = self.standardisation.select(members)
        with _ONE_CALL_AT_A_TIME:
            if is_large and self.network.READERS and chosen.is_near_zero:
                return self._run_each_folded(features, mask, layers, chosen)
            return vmap(partial(self._run_standardised, features, mask), randomness="different")(layers, chosen)

    def most_members(self, features: Tensor) -> int:
        """Returns how many members may read a batch at once. The limit keeps memory from growing with K."""
        activations = features.shape[:2].numel() * max(self.network.width, self.network.ACTIVATIONS)
        return max(1, (_MAX_CPU_ACTIVATIONS if features.is_cpu else _MAX_GPU_ACTIVATIONS) // activations)

    def score(self, bag: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each member's logits, (k, C), and the members' mean attention, (C, N)."""
        logits = []
        attention = torch.zeros(())
        for scores in self._in_turn(bag[None], members):
            logits.append(scores.logits[:, 0])
            attention = attention + scores.attention[:, 0].sum(0) / len(members)
        return torch.cat(logits).cpu().numpy(), attention.expand(self.network.outputs, -1).cpu().numpy()

    def patch_logits(self, bag: np.ndarray, members: np.ndarray) -> np.ndarray:
        """Returns (k, N, C): the logits that each patch would get if it were the whole bag."""
        return torch.cat([scores.logits for scores in self._in_turn(bag[:, None], members)]).cpu().numpy()

    def _run_standardised(self, features: Tensor, mask: Tensor, layers: Layers, own: Standardisation) -> Scores:
        """Runs one member."""
        features = own.apply(features)
        if self.network.training and self.network.feature_dropout:
            features = features * self.network.feature_dropout(torch.ones_like(features[:, :1]))
        return functional_call(self.network, layers, (features, mask), tie_weights=False)

    def _run_each_folded(self, features: Tensor, mask: Tensor, layers: Layers, chosen: Standardisation) -> Scores:
        """Runs the members one by one, since one member's products are already large enough to keep the cores busy."""
        scores = []
        for number, own in enumerate(map(Standardisation, *chosen)):
            own_layers = {name: layer[number] for name, layer in layers.items()}
            scores.append(self._run_folded(features, mask, own_layers, own))
        logits, attention, auxiliary = zip(*scores, strict=True)
        heads = tuple(map(torch.stack, zip(*auxiliary, strict=True)))
        return Scores(torch.stack(logits), torch.stack(attention), heads)

    def _run_folded(self, features: Tensor, mask: Tensor, layers: Layers, own: Standardisation) -> Scores:
        """Gives the result of `_run_standardised`, except that dropout hides the same features in all the bags."""
        kept = torch.ones_like(own.mean)
        if self.network.feature_dropout:
            kept = self.network.feature_dropout(kept)
        layers = dict(layers)
        for name in self.network.READERS:
            weight, bias = f"{name}.weight", f"{name}.bias"
            layers[weight], layers[bias] = own.fold_into(layers[weight] * kept, layers[bias])
        pooling = self.network.pooled.register_forward_hook(lambda _module, _inputs, mean: own.apply(mean) * kept)
        with pooling, _ReadByConvolution(features):
            return functional_call(self.network, layers, (features, mask), tie_weights=False)

    def _in_turn(self, bags: np.ndarray, members: np.ndarray) -> Iterator[Scores]:
        features = torch.from_numpy(bags).to(self.weights.device)
        mask = features.new_ones(bags.shape[:2], dtype=torch.bool)
        for some in torch.from_numpy(members).to(features.device).split(self.most_members(features)):
            yield self.run(self.layers(self.weights.index_select(0, some)), some, features, mask)


class _ReadByConvolution(TorchFunctionMode):
    """Runs the linear layers that read `features` as oneDNN's 1 × 1 convolutions, which beat the default BLAS."""

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self._features = features

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or args[0] is not self._features or not torch.backends.mkldnn.is_available():
            return func(*args, **(kwargs or {}))
        features, weight, bias = args
        row = features.flatten(0, 1)[None, None].permute(0, 3, 1, 2)
        products = torch.mkldnn_convolution(row, weight[:, :, None, None], bias, (0, 0), (1, 1), (1, 1), 1)
        return products.permute(0, 2, 3, 1).reshape(*features.shape[:2], -1)


def as_rows(network: MilNetwork, layers: Mapping[str, Tensor]) -> Tensor:
    """Joins the members' parameters into (K, P). This is the inverse of `Stack.layers`."""
    return torch.cat([_transposed(layers[name]).flatten(1) for name, _ in network.named_parameters()], 1)


def _transposed(stacked: Tensor) -> Tensor:
    """Reverses the axes of each member's parameter."""
    return stacked.permute(0, *range(stacked.dim() - 1, 0, -1))
