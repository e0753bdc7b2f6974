"""Decoding packed tiles."""

import time
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
import simplejpeg
import torch
from torch import Tensor

from cdnet import compute

HOST_DECODER = "jpeg"
DEVICE_DECODER = "nvjpeg"

# In levels of 255. Sound decoders fill in subsampled colour differently, but wrong colours differ by tens of levels.
_MEAN_ERROR_ALLOWED = 4.0


def decode(jpeg: bytes) -> np.ndarray:
    """Decodes on the CPU, to RGB (H, W, 3)."""
    return simplejpeg.decode_jpeg(jpeg)


def _decode_on_device(jpegs: list[bytes], device: torch.device) -> Tensor:
    from torchcodec.decoders import decode_jpeg

    # Given bytes, TorchCodec changes the process's warning filters for each, which is not safe beside other threads.
    data = [torch.frombuffer(bytearray(jpeg), dtype=torch.uint8) for jpeg in jpegs]
    return torch.stack(list(decode_jpeg(data, device=device)))


class BatchDecoder:
    """Decodes with nvJPEG, unless it fails, differs from the CPU's decoder, or is slower on the first batch."""

    def __init__(self, device: torch.device, pool: Executor) -> None:
        self._device = device
        self._pool = pool
        self._on_device: bool | None = None

    def __call__(self, jpegs: list[bytes]) -> Tensor:
        """Returns uint8 (B, 3, H, W) on the device."""
        if self._on_device is None:
            problem = self._device_problem(jpegs)
            if problem:
                compute.fall_back(f"Tiles are decoded on the CPU, because the GPU's decoder {problem}")
            compute.note("decoders", HOST_DECODER if problem else DEVICE_DECODER)
            self._on_device = not problem
        return self._decode_on_device(jpegs) if self._on_device else self._decode_on_host(jpegs)

    def _decode_on_device(self, jpegs: list[bytes]) -> Tensor:
        return _decode_on_device(jpegs, self._device)

    def _decode_on_host(self, jpegs: list[bytes]) -> Tensor:
        tiles = [torch.from_numpy(tile).to(self._device).permute(2, 0, 1) for tile in self._pool.map(decode, jpegs)]
        return torch.stack(tiles).contiguous()

    def _device_problem(self, jpegs: list[bytes]) -> str | None:
        try:
            difference = self._decode_on_device(jpegs[:1]).float() - self._decode_on_host(jpegs[:1])
            error = difference.abs().mean().item()
            if error > _MEAN_ERROR_ALLOWED:
                return f"does not work: its mean error is {error:.1f} levels of 255."
            device_seconds = _seconds(self._decode_on_device, jpegs)
        except (ImportError, OSError, RuntimeError) as failure:
            return f"does not work: {failure}"
        if device_seconds > _seconds(self._decode_on_host, jpegs):
            return (
                "is slower here. Only some GPUs have a hardware JPEG decoder, and a container needs `video` in "
                "NVIDIA_DRIVER_CAPABILITIES to use it."
            )
        return None


def _seconds(decode_batch: Callable[[list[bytes]], Tensor], jpegs: list[bytes]) -> float:
    """Returns the shorter time of two tries, since the first also allocates buffers."""
    tries = []
    for _ in range(2):
        start = time.perf_counter()
        decode_batch(jpegs)[-1, 0, 0, 0].item()  # Reading a pixel waits for the GPU.
        tries.append(time.perf_counter() - start)
    return min(tries)
