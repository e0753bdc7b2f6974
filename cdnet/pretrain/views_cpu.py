"""Renders views on the CPU, with OpenCV on uint8, one tile to a thread. `views_gpu` makes the same views."""

import cv2
import numpy as np

from cdnet.geometry import CONTEXT_FACTOR
from cdnet.pretrain.recipes import BLUR_RADIUS, BRIGHTNESS, CONTRAST, HUE, LUMA, NO_JITTER, SATURATION, ViewRecipe

_TO_GREY = np.array([LUMA] * 3, np.float32)
_LEVELS = np.arange(256)
_SOLARISED = np.where(_LEVELS < 128, _LEVELS, 255 - _LEVELS).astype(np.uint8)


def context_of(tile: np.ndarray) -> np.ndarray:
    """Returns the 5× image of a 20× tile."""
    return cv2.resize(tile, None, fx=1 / CONTEXT_FACTOR, fy=1 / CONTEXT_FACTOR, interpolation=cv2.INTER_AREA)


def render(images: list[np.ndarray], choices: np.void, recipe: ViewRecipe) -> list[np.ndarray]:
    """Renders one view of the 224 px image and, if a second image is given, of its detail. All are (H, W, 3)."""
    views = [_crop(image, choices, recipe, scale) for image, scale in zip(images, (1, CONTEXT_FACTOR), strict=False)]
    for kind in choices["order"].astype(int):
        amount = float(choices["jitter"][kind])
        if amount != NO_JITTER[kind]:
            # Both resolutions change their contrast about the first one's mean grey level.
            pivot = float(np.dot(cv2.mean(views[0])[:3], LUMA)) if kind == CONTRAST else 0.0
            views = [_jitter(view, kind, amount, pivot) for view in views]
    return [_finish(view, choices) for view in views]


def _crop(image: np.ndarray, choices: np.void, recipe: ViewRecipe, scale: int) -> np.ndarray:
    left, top, width, height = choices["box"].astype(int) * scale
    method = cv2.INTER_CUBIC if recipe.bicubic else cv2.INTER_LINEAR
    side = recipe.px * scale
    view = cv2.resize(image[top : top + height, left : left + width], (side, side), interpolation=method)
    return cv2.flip(view, 1) if choices["flip"] else view


def _jitter(view: np.ndarray, kind: int, amount: float, pivot: float) -> np.ndarray:
    if kind in (BRIGHTNESS, CONTRAST):
        return cv2.addWeighted(view, amount, view, 0, (1 - amount) * pivot)
    if kind == SATURATION:
        return cv2.transform(view, amount * np.eye(3, dtype=np.float32) + (1 - amount) * _TO_GREY)
    assert kind == HUE
    hue, *rest = cv2.split(cv2.cvtColor(view, cv2.COLOR_RGB2HSV))  # hue in 180ths of a turn
    turn = round(amount * 180) % 180
    turned = ((hue.astype(np.uint16) + turn) % 180).astype(np.uint8)
    return cv2.cvtColor(cv2.merge([turned, *rest]), cv2.COLOR_HSV2RGB)


def _finish(view: np.ndarray, choices: np.void) -> np.ndarray:
    """Turns the view grey, blurs it and solarises it, as its choices say."""
    if choices["grey"]:
        view = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY)
    sigma = float(choices["sigma"])
    if sigma:
        side = 2 * min(BLUR_RADIUS, int(3.5 * sigma) + 1) + 1
        view = cv2.GaussianBlur(view, (side, side), sigma, borderType=cv2.BORDER_REPLICATE)
    if choices["solarise"]:
        view = cv2.LUT(view, _SOLARISED)
    return cv2.cvtColor(view, cv2.COLOR_GRAY2RGB) if choices["grey"] else view
