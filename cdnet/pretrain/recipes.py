"""The random choices that make a view, drawn on the host for a whole step at once.

They depend on the seed and the step alone, so neither the number of processes nor a restart changes them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from cdnet.config.pretrain import PretrainSettings
from cdnet.models.network import INSTANCE_PX

BLUR_RADIUS = 6
LUMA = (0.299, 0.587, 0.114)

CHOICES = np.dtype(
    [
        ("box", "f4", 4),  # left, top, width and height of the crop, in whole pixels of the 224 px source image
        ("flip", "f4"),
        ("order", "f4", 4),  # the order of the four jitters below
        ("jitter", "f4", 4),  # factors of brightness, contrast and saturation, and turns of hue
        ("grey", "f4"),
        ("sigma", "f4"),  # of the blur; 0 for none
        ("solarise", "f4"),
    ]
)
"""One view of one tile. All fields are float32, so that an array of them is also a matrix."""

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
NO_JITTER = (1.0, 1.0, 1.0, 0.0)


@dataclass(frozen=True)
class Recipe:
    """How one view is drawn."""

    px: int
    """Side of the view, in context pixels."""
    window_px: int
    """Side of the square of the source image that all of a tile's views are cropped from."""
    area: tuple[float, float]
    """Range of the crop's share of that window."""
    bicubic: bool
    jitter: tuple[float, float, float, float]
    blur: float
    solarise: float = 0.0
    colour_strength: float = 1.0


def view_recipes(settings: PretrainSettings) -> list[list[Recipe]]:
    """Groups of views of one size: the two large views, then the local ones if there are any."""
    px, strength = settings.view_px, settings.colour_strength
    if settings.views == "authors":
        return [[Recipe(px, px, (0.08, 1.0), False, (0.8, 0.8, 0.8, 0.2), blur=0.5, colour_strength=strength)] * 2]
    large = Recipe(px, px, (0.4, 1.0), True, (0.4, 0.4, 0.2, 0.1), blur=1.0, colour_strength=strength)
    local = replace(large, px=16 * max(2, round(px * 6 / INSTANCE_PX)), area=(0.05, 0.4), blur=0.5)
    return [[large, replace(large, blur=0.1, solarise=0.2)], [local] * 8]


def draw_windows(window_px: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """The corners (n, 2) of `n` tiles' windows. At the paper's size the window is the whole image."""
    return rng.integers(INSTANCE_PX - window_px + 1, size=(n, 2))


def draw(recipe: Recipe, windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The choices for one view of each tile."""
    n = len(windows)
    choices = np.zeros(n, CHOICES)
    choices["box"] = _boxes(recipe.window_px, recipe.area, n, rng)
    choices["box"][:, :2] += windows
    choices["flip"] = rng.random(n) < 0.5
    choices["order"] = rng.random((n, 4)).argsort(1)
    jitter = rng.uniform(-1, 1, (n, 4)) * recipe.jitter * recipe.colour_strength
    choices["jitter"] = NO_JITTER + jitter * (rng.random((n, 1)) < 0.8)
    choices["grey"] = rng.random(n) < 0.2 * recipe.colour_strength
    choices["sigma"] = rng.uniform(0.1, 2.0, n) * (rng.random(n) < recipe.blur)
    choices["solarise"] = rng.random(n) < recipe.solarise
    return choices


def _boxes(side: int, area: tuple[float, float], n: int, rng: np.random.Generator) -> np.ndarray:
    """A random resized crop: the first of ten tries that fits, else the whole window."""
    pixels = rng.uniform(*area, (n, 10, 1)) * side**2
    aspect = np.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3), (n, 10, 1)))
    tries = np.concatenate([np.sqrt(pixels * aspect ** np.array([1, -1])).round(), np.full((n, 1, 2), side)], 1)
    size = tries[np.arange(n), (tries <= side).all(2).argmax(1)]
    return np.hstack([np.floor(rng.random((n, 2)) * (side - size + 1)), size])


def draw_drop_path(rate: float, depth: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """Factors (n, depth, 2) for the two residual branches of each block: 0 if dropped, else 1/(1 - its rate)."""
    survival = 1 - np.linspace(0, rate, depth)[:, None]
    return ((rng.random((n, depth, 2)) < survival) / survival).astype(np.float32)
