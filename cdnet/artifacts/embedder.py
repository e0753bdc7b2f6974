"""Running stored encoders on one device, batch after batch."""

import hashlib
from functools import cache

import torch
from torch import Tensor

from cdnet.artifacts.encoders import StoredEncoder
from cdnet.errors import Refusal
from cdnet.models.cpu import WorkerThreads
from cdnet.models.encoder import Encoder, freeze_for_cpu, join_patches
from cdnet.models.folder import load_encoder
from cdnet.store.uris import local_path

_GPU_BATCH = 256
_TILES_PER_WORKER = 8

_by_content: dict[tuple[bytes, str], Encoder] = {}


class Embedder:
    """Embeds batches with stored encoders. A network that several of them share runs once on each batch."""

    def __init__(self, device: str) -> None:
        self._device = device
        if device != "cpu":
            torch.cuda.set_device(device)
        self._workers = WorkerThreads() if device == "cpu" else None
        self._batch: Tensor | None = None
        self._features: dict[Encoder, Tensor] = {}
        self.batch_size = _TILES_PER_WORKER * self._workers.count if self._workers else _GPU_BATCH

    def width(self, encoder: StoredEncoder) -> int:
        return sum(network.width for network in _networks(encoder, self._device))

    def embed(self, encoder: StoredEncoder, batch: Tensor) -> Tensor:
        """Returns what `Encoder.embed` would.

        Features are reused while `batch` is the same object, so new pixels must come as a new tensor.
        """
        if batch is not self._batch:
            self._batch = batch
            self._features = {}
        networks = _networks(encoder, self._device)
        for network in networks:
            if network not in self._features:
                self._features[network] = self._run(network, batch)
        return join_patches([self._features[network] for network in networks])

    def _run(self, network: Encoder, batch: Tensor) -> Tensor:
        if self._workers:
            return self._workers.run(network.embed, batch, network.n_weights)
        return network.embed(batch)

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
