"""The precision in which a network embeds tiles."""

import torch
from torch import Tensor

from cdnet.config.known_encoders import KNOWN, name_of_repository
from cdnet.models import gpu
from cdnet.models.description import EncoderPart, HuggingFace, Timm

FLOAT16_TOLERANCE = 0.01
"""How far float16 may move features, as `error_over_spread` measures it."""


def precision_on(device: torch.device, part: EncoderPart) -> torch.dtype:
    """Returns the precision in which this network embeds on this device.

    On a GPU, that is the precision that it was trained in, or that its publisher states. Other published models run
    in float16, because bfloat16 has three bits fewer and moves their features eight times as far.
    """
    if not gpu.has_float16(device):
        return torch.float32
    if isinstance(part.architecture, Timm | HuggingFace) and not _is_published_for_bfloat16(part):
        return torch.float16
    return gpu.training_precision(device)


def error_over_spread(features: Tensor, exact: Tensor) -> float:
    """Returns the patches' root mean square error, divided by their median distance from the mean patch.

    Both inputs are (..., width). The median keeps a few patches of glass from widening the spread. After an overflow,
    the result is not finite.
    """
    features = features.flatten(0, -2)
    exact = exact.flatten(0, -2)
    error = (features - exact).norm(dim=1).square().mean().sqrt()
    spread = (exact - exact.mean(0)).norm(dim=1).median()
    return (error / spread).item()


def _is_published_for_bfloat16(part: EncoderPart) -> bool:
    if "precision" in part.recipe:
        return part.recipe["precision"] == "bfloat16"
    name = name_of_repository(part.recipe.get("source", ""))  # Version 1 of encoder.json has only UNI2-h's source.
    return name in KNOWN and KNOWN[name].precision == "bfloat16"
