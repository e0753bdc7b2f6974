"""From whole-slide images and slide labels to an evaluated classifier. For research, not diagnosis."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor

    from cdnet.models.encoder import Encoder

__all__ = ["load_encoder", "read_tiles"]


def load_encoder(uri: str | os.PathLike[str]) -> Encoder:
    """The encoder stored at `uri`, an `encoder` or `model` output, on the CPU and in evaluation mode."""
    from cdnet.models import encoder
    from cdnet.store.uris import local_path

    return encoder.load_encoder(local_path(os.fspath(uri)))


def read_tiles(path: str | os.PathLike[str], xy: ArrayLike, **options: Any) -> Iterator[Tensor]:
    """Batches (B, 3, 896, 896) of uint8 tiles whose level-0 corners are `xy`, (N, 2), in that order.

    The options are `mpp`, which overrides the slide's scale, and `batch_size`.
    """
    from cdnet.slides import stream
    from cdnet.store.uris import local_path

    return stream.read_tiles(local_path(os.fspath(path)), xy, **options)
