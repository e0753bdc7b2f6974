"""The file that holds an ensemble, and its earlier versions."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cdnet.errors import Refusal, check_version
from cdnet.mil.ensemble import MEAN_POOLING, MODEL, Ensemble
from cdnet.mil.linear import Linear
from cdnet.mil.networks import NETWORKS
from cdnet.mil.networks.dsmil import QUERY
from cdnet.mil.stack import Stack, as_rows
from cdnet.mil.standardisation import Standardisation, without_whitening

VERSION = 3

Tensors = dict[str, Tensor]


def save(ensemble: Ensemble, path: Path) -> None:
    """Writes each tensor under the name `GROUP/NAME`. A network's group is its number."""
    groups: dict[str, dict[str, Any]] = {name: vars(part) for name, part in ensemble.linear.items()}
    for number, stack in enumerate(ensemble.networks):
        groups[str(number)] = stack.layers(stack.weights) | stack.standardisation._asdict()
    groups["shares"] = ensemble.shares
    tensors = {
        f"{group}/{name}": torch.as_tensor(values).cpu().clone().contiguous()
        for group, named in groups.items()
        for name, values in named.items()
    }
    networks = [[stack.network.NAME, stack.network.outputs] for stack in ensemble.networks]
    # The metadata is a single entry, because safetensors would write several in no fixed order.
    save_file(
        tensors, path, {"cdnet": json.dumps({"version": VERSION, "networks": networks, "linear": [*ensemble.linear]})}
    )


def load(path: Path) -> Ensemble:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
        about = json.loads(metadata["cdnet"] if metadata else '{"version": 1, "classifier": "dsmil"}')
        check_version(path, about["version"], VERSION)
        if about["version"] == 1:
            tensors |= _version_1_as_2(tensors)
        if about["version"] <= 2:
            return _from_version_2(about["classifier"], tensors)

        def group(title: object) -> Tensors:
            return {name.partition("/")[2]: value for name, value in tensors.items() if name.startswith(f"{title}/")}

        networks = [_stack(name, outputs, group(number)) for number, (name, outputs) in enumerate(about["networks"])]
        return Ensemble(
            networks, {name: Linear(**_arrays(group(name))) for name in about["linear"]}, _arrays(group("shares"))
        )
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Refusal(f"The classifier {path} is missing or damaged: {error}") from None


def _stack(name: str, outputs: int, tensors: Tensors) -> Stack:
    with torch.random.fork_rng([]):  # Loading a model must not change the caller's random numbers.
        network = NETWORKS[name](tensors["mean"].shape[1], outputs).eval()
    return Stack(
        network, as_rows(network, tensors), Standardisation(*(tensors[key] for key in Standardisation._fields))
    )


def _arrays(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: value.numpy() for name, value in tensors.items()}


def _from_version_2(classifier: str, tensors: Tensors) -> Ensemble:
    """Converts a file with one part. Its weights are (K, inputs, outputs), and its biases (K, 1, outputs)."""
    mean, gain = tensors["mean"], tensors["gain"]
    shares = {MODEL: np.ones((1, len(mean)))}
    if classifier == MEAN_POOLING:
        linear = Linear(mean.numpy(), gain.numpy(), tensors["bag"].numpy(), tensors["bag_bias"][:, 0].numpy())
        return Ensemble([], {MEAN_POOLING: linear}, shares)
    converted = without_whitening(mean, gain)._asdict()
    for layer in (name.removesuffix("_bias") for name in tensors if name.endswith("_bias")):
        converted |= {f"{layer}.weight": tensors[layer].mT, f"{layer}.bias": tensors[f"{layer}_bias"]}
    return Ensemble([_stack(classifier, tensors["bag"].shape[2], converted)], {}, shares)


def _version_1_as_2(tensors: Tensors) -> Tensors:
    """In version 1 the layers are transposed, and `first` joins the instance and hidden layers."""
    layers: Tensors = {}
    for suffix in ("", "_bias"):
        first = tensors["first" + suffix].mT
        layers["instance" + suffix] = first[..., :-QUERY]
        layers["hidden" + suffix] = first[..., -QUERY:]
        layers["query" + suffix] = tensors["query" + suffix].mT
        layers["bag" + suffix] = tensors["bag" + suffix].mT
    return layers
