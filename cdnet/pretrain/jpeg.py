"""Decoding packed tiles."""

import warnings
from concurrent.futures import Executor

import numpy as np
import simplejpeg
import torch
from torch import Tensor

# Of 255. Decoders fill in subsampled colour differently, but wrong colours differ by tens.
_MEAN_ERROR_ALLOWED = 4.0


def decode(jpeg: bytes) -> np.ndarray:
    """RGB (H, W, 3)."""
    return simplejpeg.decode_jpeg(jpeg)


def _decode_on_device(jpegs: list[bytes], device: torch.device) -> Tensor:
    from torchcodec.decoders import decode_jpeg

    # Given bytes, TorchCodec changes the process's warning filters for each, which is not safe beside other threads.
    data = [torch.frombuffer(bytearray(jpeg), dtype=torch.uint8) for jpeg in jpegs]
    return torch.stack(list(decode_jpeg(data, device=device)))


class BatchDecoder:
    """Decodes with nvJPEG, unless that fails or disagrees with the CPU's decoder on the first tile."""

    def __init__(self, device: torch.device, pool: Executor) -> None:
        self._device, self._pool = device, pool
        self._on_device: bool | None = None

    def __call__(self, jpegs: list[bytes]) -> Tensor:
        """uint8 (B, 3, H, W) on the device."""
        if self._on_device is None:
            self._on_device = self._agrees(jpegs[0])
        return _decode_on_device(jpegs, self._device) if self._on_device else self._decode_on_host(jpegs)

    def _decode_on_host(self, jpegs: list[bytes]) -> Tensor:
        tiles = [torch.from_numpy(tile).to(self._device).permute(2, 0, 1) for tile in self._pool.map(decode, jpegs)]
        return torch.stack(tiles).contiguous()

    def _agrees(self, jpeg: bytes) -> bool:
        try:
            difference = _decode_on_device([jpeg], self._device).float() - self._decode_on_host([jpeg])
            if (error := difference.abs().mean().item()) <= _MEAN_ERROR_ALLOWED:
                return True
            reason = f"its mean error is {error:.1f} of 255"
        except (ImportError, OSError, RuntimeError) as failure:
            reason = str(failure)
        warnings.warn(f"Tiles are decoded on the CPU, because the GPU's decoder does not work: {reason}", stacklevel=1)
        return False
