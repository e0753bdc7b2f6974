"""Generated cohorts on real tissue, in which each slide has three independent labels.

- `context`: a coarse pattern. The classes are alike once the 4×4 means are taken off.
- `detail`: a fine pattern. The classes are alike after 4×4 averaging.
- `focus`: the pattern in one small disc of the slide. The classes are alike outside it.

Both classes of a task carry a pattern of the same contrast, so that none shows in the colours.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import openslide

from cdnet.geometry import CONTEXT_FACTOR, TILE_PX

TASKS = ("context", "detail", "focus")
SLIDES = 240
TRAINING_SLIDES = 120
TILES = 2
FOCUS_PX = 200

_FIELD_PX = 2048
_CONTRASTS = (10, 20)  # in levels of 255
_FOCUS_CONTRAST = 80
_STAIN = np.array([0.9, 1.2, 0.8], np.float32)  # more haematoxylin takes most from green


@dataclass(frozen=True)
class Pattern:
    """Noise in a band of wavelengths."""

    period_px: float
    degrees: float | None = None
    """The direction in which it varies, or none for all alike."""
    skew: int = 0
    """+1 turns it into dark spots, and -1 into pale ones."""

    def cut(self, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
        top, left = rng.integers(_FIELD_PX - np.array([height, width]) + 1)
        return _field(self)[top : top + height, left : left + width]


@functools.cache
def _field(pattern: Pattern) -> np.ndarray:
    down = np.fft.fftfreq(_FIELD_PX)[:, None]
    across = np.fft.rfftfreq(_FIELD_PX)
    band = np.exp(-0.5 * ((np.hypot(down, across) * pattern.period_px - 1) / 0.2) ** 2)
    if pattern.degrees is not None:
        band *= np.cos(np.arctan2(down, across) - np.radians(pattern.degrees)) ** 32
    noise = np.random.default_rng(0).normal(size=(_FIELD_PX, _FIELD_PX))
    field = np.fft.irfft2(np.fft.rfft2(noise) * band)
    if pattern.skew:
        field = pattern.skew * np.maximum(field - field.std(), 0)
    return ((field - field.mean()) / field.std()).astype(np.float32)


@dataclass(frozen=True)
class Cohort:
    """One variant of each task: the patterns of its two classes."""

    seed: int
    context: tuple[Pattern, Pattern]
    """Its periods are in pixels of the 5× image."""
    detail: tuple[Pattern, Pattern]
    focus: tuple[Pattern, Pattern]


COHORTS = {
    "choosing": Cohort(
        seed=0,
        context=(Pattern(32, 0), Pattern(32, 90)),
        detail=(Pattern(4, 0), Pattern(4, 90)),
        focus=(Pattern(8), Pattern(32)),
    ),
    "a": Cohort(
        seed=1,
        context=(Pattern(12), Pattern(48)),
        detail=(Pattern(2.5), Pattern(5)),
        focus=(Pattern(24, 0), Pattern(24, 90)),
    ),
    "b": Cohort(
        seed=2,
        context=(Pattern(24, 45), Pattern(24)),
        detail=(Pattern(5, skew=1), Pattern(5, skew=-1)),
        focus=(Pattern(48), Pattern(14)),
    ),
}


def draw_slides(cohort: Cohort, source: Path) -> Iterator[tuple[dict[str, int], np.ndarray]]:
    """Yields each slide's labels and RGB pixels: a row of tiles cut at random from `source`, a slide at about 20×."""
    rng = np.random.default_rng(cohort.seed)
    with openslide.OpenSlide(source) as slide:
        corners = _corners_in_tissue(slide)
        for number in range(SLIDES):
            labels = {task: number >> bit & 1 for bit, task in enumerate(TASKS)}
            tiles = (slide.read_region(tuple(at), 0, (TILE_PX, TILE_PX)) for at in rng.choice(corners, TILES).tolist())
            tissue = np.hstack([np.rot90(np.asarray(tile)[..., :3], rng.integers(4)) for tile in tiles])
            yield labels, mark(tissue, labels, cohort, rng)


def _corners_in_tissue(slide: openslide.OpenSlide) -> np.ndarray:
    step = 32
    small = np.asarray(slide.get_thumbnail(tuple(side // step for side in slide.dimensions)))
    stained = (small[..., 1] < 200).astype(np.float32)
    share = cv2.blur(stained, (TILE_PX // step,) * 2, anchor=(0, 0), borderType=cv2.BORDER_CONSTANT)
    return np.argwhere(share > 0.97)[:, ::-1] * step


def mark(tissue: np.ndarray, labels: dict[str, int], cohort: Cohort, rng: np.random.Generator) -> np.ndarray:
    """Draws the three labels into the tissue. The stain, and the strength of each pattern, vary between slides."""
    image = tissue.astype(np.float32)
    height, width = tissue.shape[:2]
    coarse = cohort.context[labels["context"]].cut(height // CONTEXT_FACTOR, width // CONTEXT_FACTOR, rng)
    fine = cohort.detail[labels["detail"]].cut(height, width, rng)
    fine = fine - _enlarge(_block_means(fine))
    contrasts = rng.uniform(*_CONTRASTS, 2).astype(np.float32)
    pattern = contrasts[0] * _enlarge(coarse) + contrasts[1] / fine.std() * fine
    # Fading towards white and black keeps the pattern from being clipped, which would move the 4×4 means.
    green = _block_means(image[..., 1].copy())
    room = _enlarge((np.minimum(green, 255 - green) / 100).clip(0, 1))
    image += rng.normal(0, 3, 3).astype(np.float32) - (room * pattern)[..., None] * _STAIN

    top, left = rng.integers(np.array([height, width]) - FOCUS_PX + 1)
    square = image[top : top + FOCUS_PX, left : left + FOCUS_PX]
    disc = np.hypot(*np.indices(square.shape[:2]) - FOCUS_PX / 2) < FOCUS_PX / 2
    focus = np.tanh(2 * cohort.focus[labels["focus"]].cut(FOCUS_PX, FOCUS_PX, rng))
    square[disc] = square.mean((0, 1)) - _FOCUS_CONTRAST * focus[disc, None] * _STAIN
    return image.round().clip(0, 255).astype(np.uint8)


def _block_means(plane: np.ndarray) -> np.ndarray:
    return cv2.resize(plane, None, fx=1 / CONTEXT_FACTOR, fy=1 / CONTEXT_FACTOR, interpolation=cv2.INTER_AREA)


def _enlarge(plane: np.ndarray) -> np.ndarray:
    return cv2.resize(plane, None, fx=CONTEXT_FACTOR, fy=CONTEXT_FACTOR, interpolation=cv2.INTER_NEAREST)
