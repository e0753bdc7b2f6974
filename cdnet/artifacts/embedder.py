"""Running stored encoders on one device, batch after batch."""

import hashlib
import math
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from cdnet.artifacts.encoders import StoredEncoder
from cdnet.errors import Refusal
from cdnet.geometry import TILE_PX, TileSpec
from cdnet.models.cpu import WorkerThreads
from cdnet.models.encoder import Encoder, freeze_for_cpu
from cdnet.models.folder import load_encoder
from cdnet.slides.cutting import cut
from cdnet.slides.focus import focus_of_patches
from cdnet.store.uris import local_path

_GPU_BATCH = 256
_TILES_PER_WORKER = 8

_by_content: dict[tuple[bytes, str], Encoder] = {}


class Embedder:
    """Embeds patches with stored encoders. A network that several of them share sees each of its images once."""

    def __init__(self, device: str, patch_px: int | None = None) -> None:
        """`patch_px` is the setting `tiling.patch_px`."""
        self._device = device
        self._patch_px = patch_px
        if device != "cpu":
            torch.cuda.set_device(device)
        self._workers = WorkerThreads() if device == "cpu" else None
        self._batch: Tensor | None = None
        self._known: dict[Encoder, tuple[np.ndarray, Tensor]] = {}

    def batch_size(self, spec: TileSpec) -> int:
        """Returns how many tiles to embed at once. They take no more memory than so many standard tiles would."""
        standard = _TILES_PER_WORKER * self._workers.count if self._workers else _GPU_BATCH
        relative_area = max(1, spec.grid * spec.patch_px / TILE_PX) ** 2
        return math.ceil(standard / relative_area)

    def width(self, encoder: StoredEncoder) -> int:
        return sum(network.width for network in _networks(encoder, self._device))

    def focus(self, spec: TileSpec, tiles: Tensor, scan_mpp: float) -> np.ndarray:
        """Returns the focus of every patch of the tiles, (B, grid, grid)."""
        measure = partial(focus_of_patches, spec=spec, scan_mpp=scan_mpp)
        return (self._workers.run(measure, tiles, 0) if self._workers else measure(tiles)).cpu().numpy()

    def embed(self, encoder: StoredEncoder, spec: TileSpec, tiles: Tensor, wanted: np.ndarray) -> Tensor:
        """Returns the features, (M, width), of the patches that are true in `wanted`, (B, grid, grid), in that order.

        Features are reused while `tiles` is the same object, so new pixels must come as a new tensor.
        """
        if tiles is not self._batch:
            self._batch = tiles
            self._known = {}
        places = np.argwhere(wanted)
        parts = []
        for network in _networks(encoder, self._device):
            [layout] = network.layouts
            span = layout.span(spec, self._patch_px)
            # An image may cover several patches, and may give a vector for each of several regions.
            image_places, within = np.divmod(places, (1, span, span))
            _, region_row, region_column = (within * layout.regions // span).T
            vectors, images = self._image_features(network, spec, span, image_places)
            parts.append(vectors[images, region_row * layout.regions + region_column])
        return torch.cat(parts, dim=1)

    def _image_features(
        self, network: Encoder, spec: TileSpec, span: int, places: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        """Returns the features of the batch's images so far, and the row there of the image at each place."""
        assert self._batch is not None
        side = spec.grid // span
        rows, vectors = self._known.get(network) or (np.full((len(self._batch), side, side), -1), None)
        missing = np.unique(places[rows[*places.T] < 0], axis=0)
        if len(missing):
            rows[*missing.T] = rows.max() + 1 + np.arange(len(missing))
            new = self._run(network, cut(self._batch, spec, missing * (1, span, span), span))
            vectors = new if vectors is None else torch.cat([vectors, new])
        assert vectors is not None, "No patch is wanted."
        self._known[network] = rows, vectors
        return vectors, rows[*places.T]

    def _run(self, network: Encoder, images: Tensor) -> Tensor:
        if self._workers:
            return self._workers.run(network.embed_images, images, network.n_weights)
        return network.embed_images(images)

    def close(self) -> None:
        if self._workers:
            self._workers.close()


@cache
def _networks(encoder: StoredEncoder, device: str) -> list[Encoder]:
    """Returns each of the encoder's networks as an encoder of its own. They stay loaded, with their compiled code."""
    if StoredEncoder.at(encoder.uri) != encoder:
        raise Refusal(f"The files of the encoder {encoder.uri} have changed. Restore them, or delete that folder.")
    whole = load_encoder(local_path(encoder.uri))
    pairs = zip(whole.description.parts, whole.networks, strict=True)
    return [_shared(Encoder([part], [network]), device) for part, network in pairs]


def _shared(network: Encoder, device: str) -> Encoder:
    """Returns an equal network that is already loaded, or else prepares this one for the device."""
    content = hashlib.sha256(network.description.model_dump_json().encode())
    for weight in network.state_dict().values():
        content.update(weight.contiguous().numpy().data)
    key = content.digest(), device
    if key not in _by_content:
        _by_content[key] = freeze_for_cpu(network) if device == "cpu" else network.to(device)
    return _by_content[key]
