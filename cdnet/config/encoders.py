"""How encoders that need no training are named: `MODEL@SCALE`, or a folder."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple, Self

from cdnet.config.pretrain import REGIONS, TRAINED
from cdnet.errors import Refusal
from cdnet.geometry import CONTEXT_FACTOR, TILE_MPP, TILE_PX

DESCRIPTION_FILE, WEIGHTS_FILE = "encoder.json", "encoder.safetensors"
"""The files in a stored encoder's folder."""
_PYRAMID = "-pyramid"
_SCALES = "@20x, @10x or @5x (or in µm per pixel: @0.5, @1 or @2)"

# timm's default `resnet18` has other weights than torchvision's, which the paper used.
_ALIASES = dict.fromkeys(("resnet18", "resnet18-imagenet"), "resnet18.tv_in1k")


@dataclass(frozen=True)
class FrozenSpec:
    """A published model and the scale at which it sees tissue."""

    source: str
    """What `timm.create_model` takes: a timm name, `hf-hub:OWNER/NAME` or `local-dir:FOLDER`."""

    grid: int
    """The patches of 224 px along a tile's side."""

    pyramid: bool = False
    """Whether slides are read at that scale, from their smaller levels, in place of being read at 20× and averaged."""

    @property
    def mpp(self) -> float:
        return grid_mpp(self.grid)

    @property
    def name(self) -> str:
        """The one spelling that stands for all the ways of naming this encoder."""
        suffix = _PYRAMID if self.pyramid else ""
        return f"{self.source.removeprefix('hf-hub:')}@{10 / self.mpp:g}x{suffix}"


class PatchLayout(NamedTuple):
    """Describes how one network divides a tile into patches."""

    grid: int
    """The images that the network sees along the tile's side."""
    kind: str = ""
    pyramid: bool = False

    @classmethod
    def of(cls, part: dict[str, Any]) -> Self:
        """Reads the layout from one of the `parts` in encoder.json."""
        scaling = part["preprocessing"]
        grid = round(grid_mpp(1) / scaling["mpp"])
        return cls(grid, part["architecture"]["kind"], scaling.get("pyramid", False))

    @property
    def tile_px(self) -> int:
        """The side, in pixels, at which the tile must be read."""
        return TILE_PX // CONTEXT_FACTOR * self.grid if self.pyramid else TILE_PX

    @property
    def rows(self) -> int:
        """The number of vectors that the network gives for a tile."""
        return (self.grid * REGIONS.get(self.kind, 1)) ** 2


def grid_mpp(grid: int) -> float:
    """Returns the µm per pixel at which a tile holds `grid` × `grid` patches of 224 px."""
    return TILE_MPP * CONTEXT_FACTOR / grid


GRID_BY_MPP = {grid_mpp(grid): grid for grid in (1, 2, 4)}
"""The scales that an encoder may have."""


def parse_frozen(name: str) -> FrozenSpec:
    """Parses a name like `resnet18@5x`, `resnet18@10x-pyramid`, `MahmoodLab/UNI@0.5` or `local-dir:FOLDER@20x`."""
    model, at, scale = (part.strip() for part in name.rpartition("@"))
    if not at:
        model = scale
    family = model.lower().partition("_")[0]
    trained = [known for known in TRAINED if known.partition("@")[0] == family]
    if trained and (family.startswith("cdnet") or "_" not in model):  # timm's `vit_small...` is published
        raise Refusal(
            f"'{name}' has no published weights: it is pre-trained on your slides. Leave out --encoder and use "
            f"--set pretrain.encoder={' or '.join(trained)}, or give --encoder the folder of an earlier run's encoder."
        )
    if not at and (similar := get_close_matches(model.lower(), TRAINED, n=1, cutoff=0.8)):
        raise Refusal(f"There is no encoder '{name}'. Did you mean {similar[0]}, which is pre-trained on your slides?")
    if not at:
        raise Refusal(
            f"The encoder '{name}' is not an encoder folder and names no scale. A published model must be told "
            f"what magnification to see: add {_SCALES}, as in '{model}@20x'."
        )
    if not model:
        raise Refusal(f"The encoder '{name}' names no model. Write MODEL@SCALE, as in 'resnet18@20x'.")
    scale = scale.lower()
    grid = _grid(name, scale.removesuffix(_PYRAMID))
    return FrozenSpec(_source(model), grid, pyramid=scale.endswith(_PYRAMID) and grid < CONTEXT_FACTOR)


def _source(model: str) -> str:
    if model.startswith("local-dir:"):
        return model
    if model.startswith(("/", "./", "../", "~")):
        return f"local-dir:{model}"
    repository = model.removeprefix("hf-hub:").removeprefix("hf_hub:")
    return f"hf-hub:{repository}" if "/" in repository else _ALIASES.get(model.lower(), model)


def _grid(name: str, scale: str) -> int:
    try:
        mpp = 10 / float(scale[:-1]) if scale.endswith(("x", "×")) else float(scale)
        return GRID_BY_MPP[mpp]
    except (ValueError, ZeroDivisionError, KeyError):
        raise Refusal(
            f"The encoder '{name}' asks for the scale '{scale}'. Tiles are read at {TILE_MPP} µm per pixel and cut "
            f"into whole 224 px patches, so the scale must be {_SCALES}."
        ) from None
