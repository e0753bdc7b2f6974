"""From whole-slide images and slide labels to an evaluated classifier. For research, not diagnosis."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdnet.api import Bag, Result, embed, evaluate, export_outlines, export_patches, predict, read_features, run, study
from cdnet.errors import Refusal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike
    from torch import Tensor

    from cdnet.models.encoder import Encoder

__all__ = [
    "Bag",
    "Refusal",
    "Result",
    "class_attention",
    "embed",
    "evaluate",
    "export_outlines",
    "export_patches",
    "load_encoder",
    "predict",
    "read_features",
    "read_tiles",
    "run",
    "save_encoder",
    "study",
]


def load_encoder(uri: str | os.PathLike[str]) -> Encoder:
    """The encoder stored at `uri`, an `encoder` or `model` output, on the CPU and in evaluation mode."""
    from cdnet.models.folder import load_encoder
    from cdnet.store.uris import local_path

    return load_encoder(local_path(os.fspath(uri)))


def save_encoder(encoder: Encoder, folder: str | os.PathLike[str]) -> None:
    """Writes a local folder that `load_encoder`, `--encoder` and `timm.create_model` read."""
    from cdnet.models.folder import save_encoder
    from cdnet.store.uris import is_bucket, local_path

    if is_bucket(uri := os.fspath(folder)) or any(local_path(uri).glob("*")):
        raise Refusal(f"An encoder is saved into a new or empty local folder, which {uri} is not.")
    save_encoder(encoder, local_path(uri))


def class_attention(encoder: Encoder, tiles: Tensor) -> np.ndarray:
    """(B, heads, 14, 14) for tiles (B, 3, 896, 896): where the class token looks in the last block."""
    from cdnet.models import attention

    return attention.class_attention(encoder, tiles)


def read_tiles(path: str | os.PathLike[str], xy: ArrayLike, **options: Any) -> Iterator[Tensor]:
    """Batches (B, 3, 896, 896) of uint8 tiles whose level-0 corners are `xy`, (N, 2), in that order.

    The options are `mpp`, which overrides the slide's scale, and `batch_size`.
    """
    from cdnet.slides import direct

    if "://" in (path := os.fspath(path)):  # a local slide is spared the store's imports
        from cdnet.slide_io.sources import local_slide

        path = local_slide(path)
    return direct.read_tiles(Path(path).expanduser(), xy, **options)
