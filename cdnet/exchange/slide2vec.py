"""slide2vec: `tile_embeddings/SLIDE.pt` or `.npz` with `SLIDE.meta.json`, and `tiles/SLIDE.coordinates.npz`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cdnet.errors import Refusal
from cdnet.exchange import arrays
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import PatchGrid, stated_number
from cdnet.mil.bags import MAX_INSTANCES

COORDINATES = ".coordinates.npz"
_METADATA = ".meta.json"


def recognises(path: Path) -> bool:
    return path.with_suffix(_METADATA).is_file()


def origin(path: Path) -> Origin:
    with _metadata(path) as stated:
        side = _number(stated, "requested_tile_size_px")
        mpp = _number(stated, "requested_spacing_um")
        encoder = str(stated.get("encoder_name") or "") or None
        return Origin(encoder=encoder, patch_um=side * mpp if side and mpp else None, mpp=mpp)


def patch_grid(path: Path) -> PatchGrid:
    with _metadata(path) as stated:
        size = round(_number(stated, "tile_size_lv0") or 0) or None
        coordinates = _coordinates_file(path, stated.get("coordinates_npz_path") or path.stem + COORDINATES)
    if not coordinates:
        return PatchGrid(size=size)
    x, y = arrays.columns(coordinates, ["x", "y"])
    if x.shape != y.shape or len(x.shape) != 1 or x.shape[0] > MAX_INSTANCES:
        raise Refusal(f"{coordinates} must have an x and a y for each patch. Replace or remove the file.")
    xy = np.stack([x[:], y[:]], 1)
    if not recognises(coordinates):
        return PatchGrid(xy, size)
    with _metadata(coordinates) as stated:
        width, height = map(int, stated["slide"]["dimensions"])
        mpp = _number(stated["slide"], "base_spacing_um")
        return PatchGrid(xy, size, mpp, _number(stated["tiling"], "overlap"), (width, height))


def _coordinates_file(path: Path, stated: str) -> Path | None:
    """Looks in the job's `tiles` folder, since the stated path is that on the machine that made the features."""
    job = next((folder.parent for folder in path.parents[:2] if folder.name == "tile_embeddings"), None)
    if not job:
        return None
    annotation = path.parent.relative_to(job / "tile_embeddings")
    coordinates = job / "tiles" / annotation / PurePosixPath(stated).name
    return coordinates if coordinates.is_file() else None


@contextmanager
def _metadata(path: Path) -> Iterator[dict[str, Any]]:
    file = path.with_suffix(_METADATA)
    try:
        yield json.loads(file.read_bytes())
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise Refusal(f"{file} is damaged, or is not slide2vec's: {error!r}. Replace or remove the file.") from None


def _number(stated: dict[str, Any], name: str) -> float | None:
    return None if stated.get(name) is None else stated_number(name, stated[name])
