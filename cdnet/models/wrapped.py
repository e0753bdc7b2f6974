"""Another library's model as a network."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from cdnet.models import cpu
from cdnet.models.network import Colour, EncoderNetwork


class WrappedNetwork(EncoderNetwork):
    """Wraps any module that turns standardised images into vectors."""

    def __init__(self, model: nn.Module, width: int, mean: Colour, std: Colour) -> None:
        super().__init__(width, 0, mean, std)
        self.model = model

    def encode(self, image: Tensor, detail: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
        image = self.standardise(image)
        with cpu.FastLinear() if cpu.is_fast(image) else nullcontext():
            return pooled_output(self.model, image)

    def standardise(self, image: Tensor) -> Tensor:
        """Scales whole rows of pixels, channels last, because a loop over three channels cannot be vectorised."""
        gain, shift = (values.flatten().repeat(image.shape[3]) for values in self.scaling(image))
        rows = image.permute(0, 2, 3, 1).flatten(2).to(gain.dtype)
        return torch.addcmul(shift, rows, gain).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


def pooled_output(model: nn.Module, image: Tensor) -> Tensor:
    """Returns one vector for each image.

    For a model that does not pool, such as Virchow, that is its class token joined to the mean of its other tokens.
    """
    output = model(image)
    prefix = getattr(model, "num_prefix_tokens", 0)
    if output.ndim == 3 and prefix:
        return class_and_mean(output, prefix)
    return output


def class_and_mean(tokens: Tensor, prefix: int) -> Tensor:
    """Joins the class token to the mean of the image tokens, which follow the first `prefix` tokens."""
    return torch.cat([tokens[:, 0], tokens[:, prefix:].mean(1)], 1)
