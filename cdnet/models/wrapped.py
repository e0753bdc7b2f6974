"""Another library's model as a network."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from cdnet.models import cpu
from cdnet.models.network import Colour, Network


class Wrapped(Network):
    """Any module that turns standardised images into vectors."""

    def __init__(self, model: nn.Module, width: int, mean: Colour, std: Colour) -> None:
        super().__init__(mean, std)
        self.model, self.width = model, width

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        image = self.standardise(image)
        with cpu.FastLinear() if cpu.is_fast(image) else nullcontext():
            return pooled(self.model, image)

    def standardise(self, image: Tensor) -> Tensor:
        """Channels last, and by whole rows of pixels: a loop over three channels cannot be vectorised."""
        gain, shift = (values.flatten().repeat(image.shape[3]) for values in self.scaling(image))
        rows = image.permute(0, 2, 3, 1).flatten(2).to(gain.dtype)
        return torch.addcmul(shift, rows, gain).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


def pooled(model: nn.Module, image: Tensor) -> Tensor:
    """A model that does not pool, such as Virchow, gives its class token joined to the mean of its patch tokens."""
    output = model(image)
    prefix = getattr(model, "num_prefix_tokens", 0)
    if output.ndim == 3 and prefix:
        return torch.cat([output[:, 0], output[:, prefix:].mean(1)], 1)
    return output
