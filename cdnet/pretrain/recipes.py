"""The random choices that make a view, drawn on the host for a whole step at once.

They depend on the seed and the step alone, so neither the number of processes nor a restart changes them.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cdnet.config.pretrain import PretrainSettings
from cdnet.geometry import IMAGE_PX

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
class ViewRecipe:
    """The ranges and chances from which one view is drawn."""

    px: int
    """The side of the view, in context pixels."""
    window_px: int
    """The side of the square of the source image that all of a tile's views are cropped from."""
    area: tuple[float, float]
    """The range of the crop's share of that window."""
    bicubic: bool
    jitter: tuple[float, float, float, float]
    """The largest changes of brightness, contrast, saturation and hue."""
    blur: float
    """The chance of blurring."""
    solarise: float = 0.0
    """The chance of solarising."""
    colour_strength: float = 1.0


def view_recipes(settings: PretrainSettings) -> list[list[ViewRecipe]]:
    """Returns the views in groups of one size: the two large views, then the local ones if there are any."""
    px = settings.view_px
    recipe = partial(ViewRecipe, px=px, window_px=px, colour_strength=settings.colour_strength)
    if settings.views == "authors":
        large = recipe(area=(0.08, 1.0), bicubic=False, jitter=(0.8, 0.8, 0.8, 0.2), blur=0.5)
        return [[large, large]]
    first = recipe(area=(0.4, 1.0), bicubic=True, jitter=(0.4, 0.4, 0.2, 0.1), blur=1.0)
    second = replace(first, blur=0.1, solarise=0.2)
    local_px = 16 * max(2, round(px * 6 / IMAGE_PX))  # 96 px beside large views of 224
    local = replace(first, px=local_px, area=(0.05, 0.4), blur=0.5)
    return [[first, second], [local] * 8]


def draw_windows(window_px: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draws the corners (n, 2) of `n` tiles' windows. At the paper's size, the window is the whole image."""
    return rng.integers(IMAGE_PX - window_px + 1, size=(n, 2))


def draw(recipe: ViewRecipe, windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws the choices for one view of each tile. Seeded results depend on the order of these draws."""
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
    """Draws `n` random resized crops. Each is the first of ten tries that fits, or else the whole window."""
    pixels = rng.uniform(*area, (n, 10, 1)) * side**2
    aspect = np.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3), (n, 10, 1)))
    tries = np.sqrt(pixels * aspect ** np.array([1, -1])).round()  # widths and heights, (n, 10, 2)
    tries = np.concatenate([tries, np.full((n, 1, 2), side)], 1)
    first_that_fits = (tries <= side).all(2).argmax(1)
    size = tries[np.arange(n), first_that_fits]
    corner = np.floor(rng.random((n, 2)) * (side - size + 1))
    return np.hstack([corner, size])


def draw_drop_path(rate: float, depth: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draws factors (n, depth, 2) for each block's two residual branches: 0 if dropped, else 1/(1 - its rate)."""
    survival = 1 - np.linspace(0, rate, depth)[:, None]
    return ((rng.random((n, depth, 2)) < survival) / survival).astype(np.float32)
