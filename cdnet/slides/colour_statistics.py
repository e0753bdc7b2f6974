"""Measures the colour of a slide's tissue, for the baseline that predicts from colour alone."""

import numpy as np
import torch
from torch import Tensor

_STEP_PX = 7
"""One pixel in this many is read, across and down. An odd step does not line up with JPEG's blocks."""


class ColourStatistics:
    """Adds up the pixels of a slide's patches, on whichever device holds them."""

    def __init__(self) -> None:
        self._sums = torch.zeros(2, 3, dtype=torch.int64)
        self._n_pixels = 0

    def add(self, patches: Tensor, wanted: np.ndarray) -> None:
        """Takes uint8 patches, (B, grid, grid, 3, side, side), and counts those that are true in `wanted`."""
        pixels = patches[..., ::_STEP_PX, ::_STEP_PX][*wanted.nonzero()].int()
        sums = torch.stack([pixels.sum((0, 2, 3)), pixels.square().sum((0, 2, 3))])
        self._sums = self._sums.to(sums.device) + sums
        self._n_pixels += pixels[:, 0].numel()

    def result(self) -> list[float] | None:
        """Returns the means of red, green and blue, and then their standard deviations. It is None without pixels."""
        if not self._n_pixels:
            return None
        mean, mean_square = self._sums.cpu().numpy() / self._n_pixels
        deviation = np.sqrt((mean_square - mean**2).clip(min=0))
        return np.concatenate([mean, deviation]).round(3).tolist()
