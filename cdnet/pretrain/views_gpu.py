"""Renders views on the GPU, a whole batch at once. No view's choices cause a branch, so it compiles to few kernels.

`views_cpu` makes the same views. Colours are computed as three planes of floats from 0 to 255, and stored as uint8.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.geometry import CONTEXT_FACTOR, IMAGE_PX
from cdnet.models.gpu import compiled_when_fast
from cdnet.models.layers import cut_squares
from cdnet.pretrain.recipes import (
    BLUR_RADIUS,
    BRIGHTNESS,
    CHOICES,
    CONTRAST,
    HUE,
    LUMA,
    NO_JITTER,
    SATURATION,
    ViewRecipe,
)

Planes = list[Tensor]

_COLUMN = {name: field[1] // 4 for name, field in (CHOICES.fields or {}).items()}
"""Where each field of `CHOICES` starts in a row of floats."""


def render(images: list[Tensor], choices: Tensor, recipe: ViewRecipe) -> list[Tensor]:
    """Renders views (V·B, 3, H, W) of the 224 px images (B, 3, 224, 224) and, if it is given, of their detail.

    `choices` has a row for each view: row i is a view of tile i mod B.
    """
    views = []
    mixes = None
    kernel = _blur_kernel(choices)
    for image, scale in zip(images, (1, CONTEXT_FACTOR), strict=False):
        crop = _crop(image, *_taps(choices, recipe.px * scale, scale, recipe.bicubic))
        if mixes is None:  # Both resolutions change their contrast about the first one's mean grey level.
            pivot = _mean_grey(crop, _mixing_table(choices, None))
            mixes = _mixing_table(choices, pivot)
        view = _blur_across(_colour(crop, mixes, choices), kernel)
        views.append(_blur_down(view, kernel, choices))
    return views


@compiled_when_fast
def context_of(tiles: Tensor) -> Tensor:
    """Returns the 5× images of 20× tiles."""
    return _pixels(F.avg_pool2d(tiles.float(), CONTEXT_FACTOR))


def patch_of(tiles: Tensor, which: Tensor) -> Tensor:
    """Returns one of each tile's sixteen 224 px patches."""
    tile = torch.arange(len(tiles), device=tiles.device)
    return cut_squares(tiles, IMAGE_PX)[tile, which // CONTEXT_FACTOR, which % CONTEXT_FACTOR]


def _field(choices: Tensor, name: str, index: int = 0) -> Tensor:
    return choices[:, _COLUMN[name] + index, None, None]  # (views, 1, 1)


def _pixels(values: Tensor) -> Tensor:
    return (values.clamp(0, 255) + 0.5).to(torch.uint8)


@compiled_when_fast
def _taps(choices: Tensor, px: int, scale: int, bicubic: bool) -> tuple[Tensor, Tensor]:
    """Returns the source positions that resampling reads and their weights, (views, 2, taps, px): across, then down."""
    box = choices[:, _COLUMN["box"] : _COLUMN["box"] + 4, None, None] * scale
    start, length = box[:, :2], box[:, 2:]
    at = torch.arange(px, device=choices.device) + 0.5
    across = torch.where(_field(choices, "flip") > 0, px - at, at)
    centre = torch.stack([across, at.expand_as(across)], 1) * length / px - 0.5
    offsets = torch.arange(-1, 3, device=choices.device) if bicubic else torch.arange(2, device=choices.device)
    taps = centre.floor() + offsets[:, None]
    positions = (start + torch.minimum(taps.clamp(min=0), length - 1)).int()
    distance = (taps - centre).abs()
    if not bicubic:
        return positions, 1 - distance
    # This is Keys' cubic with a = -0.75, as in OpenCV and PyTorch.
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = ((-0.75 * distance + 3.75) * distance - 6) * distance + 3
    return positions, torch.where(distance <= 1, near, far)


@compiled_when_fast
def _crop(images: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    """Crops, flips and resizes, as a weighted sum of the source pixels that `_taps` names."""
    tile = (torch.arange(len(taps), device=images.device) % len(images))[:, None, None, None]
    channel = torch.arange(3, device=images.device)[:, None, None]
    total = images.new_zeros((), dtype=torch.float32)
    for down in range(taps.shape[2]):
        for across in range(taps.shape[2]):
            pixels = images[tile, channel, taps[:, 1, down, None, :, None], taps[:, 0, across, None, None, :]]
            total = total + pixels * weights[:, 1, down, None, :, None] * weights[:, 0, across, None, None, :]
    return _pixels(total)


def _grey(rgb: Planes) -> Tensor:
    return LUMA[0] * rgb[0] + LUMA[1] * rgb[1] + LUMA[2] * rgb[2]


@compiled_when_fast
def _mixing_table(choices: Tensor, pivot: Tensor | None) -> Tensor:
    """Returns each view's colour jitters in a fixed shape, (views, 7, 3): three mixes, a turn of hue, three mixes.

    A mix is x ← clamp(a·x + b·grey(x) + c), which covers brightness, contrast and saturation. It is the identity in
    the slots that a view's order leaves empty.

    `pivot` is each view's mean grey level at the moment when its contrast changes. Without it, the table holds only
    the jitters before that moment, so that the pivot can be measured.
    """
    order = choices[:, _COLUMN["order"] : _COLUMN["order"] + 4]
    slots = torch.arange(7, device=choices.device)
    place = torch.arange(4, device=choices.device)
    hue_place = ((order == HUE) * place).sum(1, keepdim=True)
    in_slot = (place - hue_place + 3)[..., None] == slots  # (views, 4, 7)
    active = torch.ones_like(order, dtype=torch.bool)
    if pivot is None:
        active = place < ((order == CONTRAST) * place).sum(1, keepdim=True)

    def amount(kind: int) -> Tensor:
        """Returns (views, 7), with the factor less 1, or the turn, in this jitter's slot and 0 elsewhere."""
        here = ((order == kind) & active)[..., None] & in_slot
        return here.any(1) * (_field(choices, "jitter", kind)[:, 0] - NO_JITTER[kind])

    brightness, contrast, saturation, hue = map(amount, (BRIGHTNESS, CONTRAST, SATURATION, HUE))
    shift = hue if pivot is None else hue - contrast * pivot[:, None]
    return torch.stack([1 + brightness + contrast + saturation, -saturation, shift], 2)


def _jitter(images: Tensor, table: Tensor) -> Planes:
    rgb = list(images.float().unbind(1))
    for slot in range(7):
        a, b, c = table[:, slot, :, None, None].unbind(1)
        if slot == 3:
            rgb = _turn_hue(rgb, c)
        else:
            shared = b * _grey(rgb) + c
            rgb = [(a * plane + shared).clamp(0, 255) for plane in rgb]
    return rgb


def _turn_hue(rgb: Planes, turns: Tensor) -> Planes:
    """Turns the hue by going through HSV and back, with the hue in sixths of a turn."""
    red, green, blue = rgb
    value = torch.maximum(red, torch.maximum(green, blue))
    chroma = value - torch.minimum(red, torch.minimum(green, blue))
    others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, others) / chroma.clamp(min=1e-3) + 6 * turns
    angles = [hue + phase - 6 * ((hue + phase) / 6).floor() for phase in (5, 3, 1)]
    return [value - chroma * torch.minimum(angle, 4 - angle).clamp(0, 1) for angle in angles]


@compiled_when_fast
def _mean_grey(images: Tensor, table: Tensor) -> Tensor:
    return _grey(_jitter(images, table)).mean((1, 2))


@compiled_when_fast
def _colour(images: Tensor, table: Tensor, choices: Tensor) -> Tensor:
    """Applies the jitters, then turns the chosen views grey."""
    rgb = _jitter(images, table)
    is_grey = _field(choices, "grey") > 0
    return torch.stack([_pixels(torch.where(is_grey, _grey(rgb), plane)) for plane in rgb], 1)


@compiled_when_fast
def _blur_kernel(choices: Tensor) -> Tensor:
    """Returns each view's Gaussian weights, (views, 13, 1, 1, 1). A σ of 0 gives the identity."""
    offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=choices.device)
    sigma = _field(choices, "sigma")[:, 0].clamp(min=0.01)
    return (-0.5 * (offsets / sigma) ** 2).softmax(1)[..., None, None, None]


def _blur(images: Tensor, kernel: Tensor, dim: int) -> Tensor:
    side = images.shape[dim]
    at = torch.arange(side, device=images.device)
    total = images.new_zeros((), dtype=torch.float32)
    for tap in range(2 * BLUR_RADIUS + 1):
        source = (at + tap - BLUR_RADIUS).clamp(0, side - 1)
        total = total + kernel[:, tap] * images.index_select(dim, source)
    return _pixels(total)


@compiled_when_fast
def _blur_across(images: Tensor, kernel: Tensor) -> Tensor:
    return _blur(images, kernel, 3)


@compiled_when_fast
def _blur_down(images: Tensor, kernel: Tensor, choices: Tensor) -> Tensor:
    """Blurs vertically, and solarises in the same kernel, since that is the last change to a view."""
    images = _blur(images, kernel, 2)
    is_solarised = _field(choices, "solarise")[:, None] > 0
    return torch.where(is_solarised & (images >= 128), 255 - images, images)
