"""How much work a network does for one image. It is counted from the architecture, so it needs no weights."""

from typing import NamedTuple

from cdnet.config.layout import PatchLayout
from cdnet.geometry import IMAGE_PX


class Workload(NamedTuple):
    multiply_adds: float
    activations: float
    """How many numbers its linear and convolutional layers put out. Moving those is most of a light network's time."""
    weights: float
    width: int
    """The length of a vector of features."""
    input_px: int = IMAGE_PX


class Network(NamedTuple):
    name: str
    """The encoders of a study that have this name in common run the network once."""
    layout: PatchLayout
    work: Workload


class VitShape(NamedTuple):
    """A vision transformer whose MLP has as many weights as the usual one, of four times the width."""

    width: int
    depth: int
    token_px: int = 16

    def workload(self, input_px: int = IMAGE_PX) -> Workload:
        tokens = (input_px // self.token_px) ** 2 + 1
        numbers = self.depth * tokens * self.width
        embedding = 3 * input_px**2 * self.width
        # For each number, attention's projections take 4 widths and the MLP 8. Attention itself takes 2 for each token.
        multiply_adds = embedding + numbers * (12 * self.width + 2 * tokens)
        return Workload(multiply_adds, 9 * numbers, 12 * self.depth * self.width**2, self.width, input_px)
