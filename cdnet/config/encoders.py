"""How encoders that need no training are named: `MODEL@SCALE`, or a folder."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from cdnet.config.pretrain import REGIONS, TRAINED
from cdnet.errors import Refusal
from cdnet.geometry import CONTEXT_FACTOR, TILE_MPP, TILE_PX

DESCRIPTION_FILE, WEIGHTS_FILE = "encoder.json", "encoder.safetensors"
"""What a stored encoder's folder holds."""

_GRIDS = (4, 2, 1)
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
    """Instances of 224 px along a tile's side."""

    pyramid: bool = False
    """Whether slides are read at that scale, from their smaller levels, in place of being read at 20× and averaged."""

    @property
    def mpp(self) -> float:
        return grid_mpp(self.grid)

    @property
    def name(self) -> str:
        """One spelling for all the ways of naming this encoder."""
        return f"{self.source.removeprefix('hf-hub:')}@{10 / self.mpp:g}x{_PYRAMID * self.pyramid}"


class PatchLayout(NamedTuple):
    """How one network divides a tile."""

    grid: int
    """Images that it sees along the tile's side."""
    kind: str = ""
    pyramid: bool = False

    @classmethod
    def of(cls, part: dict[str, Any]) -> Self:
        """From a part of an encoder's description."""
        scaling = part["preprocessing"]
        return cls(round(grid_mpp(1) / scaling["mpp"]), part["architecture"]["kind"], scaling.get("pyramid", False))

    @property
    def tile_px(self) -> int:
        """The side at which it needs the tile read."""
        return TILE_PX // CONTEXT_FACTOR * self.grid if self.pyramid else TILE_PX

    @property
    def rows(self) -> int:
        """Vectors that it stores for the tile."""
        return (self.grid * REGIONS.get(self.kind, 1)) ** 2


def grid_mpp(grid: int) -> float:
    """µm per pixel at which a tile holds `grid` × `grid` instances of 224 px."""
    return TILE_MPP * CONTEXT_FACTOR / grid


def parse_frozen(name: str) -> FrozenSpec:
    """Read `resnet18@5x`, `resnet18@10x-pyramid`, `MahmoodLab/UNI@0.5` or `local-dir:FOLDER@20x`."""
    model, at, scale = (part.strip() for part in name.rpartition("@"))
    if not at:
        model = scale
    trained = [known for known in TRAINED if known.partition("@")[0] == model.lower().partition("_")[0]]
    if trained and (model.lower().startswith("cdnet") or "_" not in model):
        raise Refusal(
            f"'{name}' has no published weights: it is pre-trained on your slides. Leave out --encoder and use "
            f"--set pretrain.encoder={' or '.join(trained)}, or give --encoder the folder of an earlier run's encoder."
        )
    if not at:
        raise Refusal(
            f"The encoder '{name}' is not an encoder folder and names no scale. A published model must be told "
            f"what magnification to see: add {_SCALES}, as in '{model}@20x'."
        )
    if not model:
        raise Refusal(f"The encoder '{name}' names no model. Write MODEL@SCALE, as in 'resnet18@20x'.")
    grid = _grid(name, plain := scale.lower().removesuffix(_PYRAMID))
    return FrozenSpec(_source(model), grid, pyramid=plain != scale.lower() and grid < CONTEXT_FACTOR)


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
    except (ValueError, ZeroDivisionError):
        mpp = 0.0
    for grid in _GRIDS:
        if mpp == grid_mpp(grid):
            return grid
    raise Refusal(
        f"The encoder '{name}' asks for the scale '{scale}'. Tiles are read at {TILE_MPP} µm per pixel and cut "
        f"into whole 224 px instances, so the scale must be {_SCALES}."
    )
