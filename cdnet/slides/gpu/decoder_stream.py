"""One set of GPU decoders on a CUDA stream of its own, which turns a `DecodePlan` into finished tiles."""

from contextlib import ExitStack
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F

from cdnet.slides.gpu.libraries import Libraries
from cdnet.slides.gpu.nvjpeg2000 import NvJpeg2000
from cdnet.slides.gpu.nvtiff import NvTiff
from cdnet.slides.gpu.plans import DecodePlan
from cdnet.slides.gpu.streams import CudaStream
from cdnet.slides.readers.jpeg2000 import FROM_YCBCR
from cdnet.slides.resample import resampling_matrix

_AT_ONCE = 4
"""How many tiles are held as floats at a time, which bounds the GPU memory."""


class DecoderStream:
    def __init__(self, libraries: Libraries, stream: CudaStream) -> None:
        self.stream = stream
        self._libraries = libraries
        self._cleanup = ExitStack()
        # Each stream has its own cache, because GPU memory belongs to the stream that allocated it.
        self._matrix = lru_cache(maxsize=16)(_matrix)

    @cached_property
    def _nvtiff(self) -> NvTiff:
        return NvTiff(self._libraries.nvtiff, self.stream, self._cleanup)

    @cached_property
    def _nvjpeg2000(self) -> NvJpeg2000:
        return NvJpeg2000(self._libraries.nvjpeg2k, self.stream, self._cleanup)

    def decode(self, plan: DecodePlan) -> torch.Tensor:
        """Returns uint8 tiles of shape (N, px, px, 3), once the GPU has finished them."""
        count = len(plan.boxes)
        side = max(max(box.width, box.height) for box in plan.boxes)
        with self.stream.finishing():
            decoded = torch.zeros((count, side, side, 3), dtype=torch.uint8, device=self.stream.device)
            library = self._nvjpeg2000 if plan.joined else self._nvtiff
            library.decode(plan, decoded)
            tiles = decoded.new_empty((count, plan.px, plan.px, 3))
            for start in range(0, count, _AT_ONCE):
                some = slice(start, start + _AT_ONCE)
                tiles[some] = self._finish(decoded[some], plan, some)
        return tiles

    def close_file(self) -> None:
        if "_nvtiff" in vars(self):
            self._nvtiff.close_file()

    def close(self) -> None:
        with self.stream.finishing():
            self._cleanup.close()

    def _finish(self, decoded: torch.Tensor, plan: DecodePlan, some: slice) -> torch.Tensor:
        """Takes block means, converts the colours and resamples, as the CPU does after decoding."""
        # Half precision is good to an eighth of a grey level, and its matrix products cost next to nothing.
        pixels = decoded.permute(0, 3, 1, 2).to(torch.float16 if decoded.is_cuda else torch.float32)
        if plan.pooling > 1:
            pixels = F.avg_pool2d(pixels, plan.pooling)
        if plan.is_ycbcr:
            pixels = _to_rgb(pixels)
        side = pixels.shape[-1]
        starts = plan.starts[some]
        is_exact = plan.ratio == 1 and side == plan.px and set(starts) == {(0, 0)}
        if not is_exact:
            matrix = partial(self._matrix, plan.px, side, plan.ratio, pixels.device, pixels.dtype)
            across, down = [], []
            for box, (x, y) in zip(plan.boxes[some], starts, strict=True):
                across.append(matrix(box.width // plan.pooling, x))
                down.append(matrix(box.height // plan.pooling, y))
            pixels = torch.stack(down)[:, None] @ pixels @ torch.stack(across)[:, None].mT
        return pixels.round().clamp(0, 255).permute(0, 2, 3, 1)


def _to_rgb(ycbcr: torch.Tensor) -> torch.Tensor:
    matrix = torch.from_numpy(FROM_YCBCR).to(ycbcr.device, torch.float32)
    rgb = torch.einsum("oc,bchw->bohw", matrix[:, :3], ycbcr.float()) + matrix[:, 3, None, None]
    return rgb.to(ycbcr).clamp(0, 255)


def _matrix(
    px: int, padded: int, ratio: float, device: torch.device, dtype: torch.dtype, length: int, start: float
) -> torch.Tensor:
    """Returns the (px, padded) matrix that resamples the first `length` pixels of one axis."""
    matrix = np.pad(resampling_matrix(length, start, ratio, px), ((0, 0), (0, padded - length)))
    return torch.from_numpy(matrix).to(device, dtype)
