"""Another library's model as a network."""

import torch
from torch import Tensor, nn

from cdnet.models.network import Colour, Network


class Wrapped(Network):
    """Any module that turns standardised images into vectors."""

    def __init__(self, model: nn.Module, width: int, mean: Colour, std: Colour) -> None:
        super().__init__(mean, std)
        self.model, self.width = model, width

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        return pooled(self.model, self.standardise(image).contiguous(memory_format=torch.channels_last))


def pooled(model: nn.Module, image: Tensor) -> Tensor:
    """A model that does not pool, such as Virchow, gives its class token joined to the mean of its patch tokens."""
    output = model(image)
    prefix = getattr(model, "num_prefix_tokens", 0)
    if output.ndim == 3 and prefix:
        return torch.cat([output[:, 0], output[:, prefix:].mean(1)], 1)
    return output
