"""nvJPEG2000 on joined codestreams. Its cost is per call, so one call decodes many stored tiles."""

from contextlib import ExitStack
from ctypes import POINTER, Structure, c_int, c_size_t, c_uint32, c_void_p, pointer
from typing import Any

import torch

from cdnet.slides.gpu.libraries import call, create
from cdnet.slides.gpu.plans import DecodePlan
from cdnet.slides.gpu.streams import CudaStream

_UINT8 = 0


class NvJpeg2000Image(Structure):
    """nvjpeg2kImage_t"""

    _fields_ = (
        ("pixel_data", POINTER(c_void_p)),
        ("pitch_in_bytes", POINTER(c_size_t)),
        ("pixel_type", c_int),
        ("num_components", c_uint32),
    )


class NvJpeg2000:
    """An nvJPEG2000 decoder, which runs one decode at a time."""

    def __init__(self, library: Any, stream: CudaStream, cleanup: ExitStack) -> None:
        self._library = library
        self._stream = stream
        self._handle = create(library, "nvjpeg2kCreateSimple")
        cleanup.callback(library.nvjpeg2kDestroy, self._handle)
        self._state = create(library, "nvjpeg2kDecodeStateCreate", self._handle)
        cleanup.callback(library.nvjpeg2kDecodeStateDestroy, self._state)
        self._parsed = create(library, "nvjpeg2kStreamCreate")
        cleanup.callback(library.nvjpeg2kStreamDestroy, self._parsed)

    def decode(self, plan: DecodePlan, out: torch.Tensor) -> None:
        """Writes each box to the top left of its (height, width, 3) part of `out`, with no colour conversion."""
        joined = plan.joined
        assert joined
        width, height = joined.tile_size
        across, down = joined.subsampling
        total = sum(count for _, count in joined.codestreams)
        luma_shape = total, height, width
        chroma_shape = total, height // down, width // across
        planes = [out.new_empty(shape) for shape in (luma_shape, chroma_shape, chroma_shape)]
        done = 0
        for codestream, count in joined.codestreams:
            self._decode_column(codestream, [plane[done : done + count] for plane in planes])
            done += count
        planes[1:] = [plane.repeat_interleave(down, 1).repeat_interleave(across, 2) for plane in planes[1:]]
        stored = torch.stack(planes, dim=-1)
        for part, box, grid in zip(out, plan.boxes, joined.grids, strict=True):
            mosaic = stored[torch.from_numpy(grid)].transpose(1, 2).reshape(len(grid) * height, -1, 3)
            x, y = box.x % width, box.y % height
            part[: box.height, : box.width] = mosaic[y : y + box.height, x : x + box.width]

    def _decode_column(self, codestream: bytes, planes: list[torch.Tensor]) -> None:
        library, handle = self._library, self._handle
        addresses = (c_void_p * 3)(*(plane.data_ptr() for plane in planes))
        pitches = (c_size_t * 3)(*(plane.stride(1) for plane in planes))
        image = pointer(NvJpeg2000Image(addresses, pitches, _UINT8, 3))
        call(library, "nvjpeg2kStreamParse", handle, codestream, c_size_t(len(codestream)), 0, 0, self._parsed)
        with self._stream.finishing():
            call(library, "nvjpeg2kDecodeImage", handle, self._state, self._parsed, None, image, self._stream.pointer)
