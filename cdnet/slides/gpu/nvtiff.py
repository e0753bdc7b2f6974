"""nvTIFF 0.8: regions of a JPEG or JPEG 2000 TIFF, as RGB in device memory."""

import os
from contextlib import ExitStack
from ctypes import POINTER, Structure, c_int32, c_size_t, c_uint32, c_void_p, pointer
from typing import Any

import torch

from cdnet.slides.gpu.libraries import call, create
from cdnet.slides.gpu.plans import DecodePlan
from cdnet.slides.gpu.streams import CudaStream

_RGB_I_UINT8 = 1


class NvTiffRegion(Structure):
    """nvtiffDecodeRegion_t"""

    _fields_ = (("ifd_offset", c_size_t), ("x", c_int32), ("y", c_int32), ("width", c_uint32), ("height", c_uint32))


class NvTiffImage(Structure):
    """nvtiffImage_t"""

    _fields_ = (("plane_data", POINTER(c_void_p)), ("plane_pitch_bytes", POINTER(c_size_t)), ("num_planes", c_uint32))


class NvTiff:
    """An nvTIFF decoder, which runs one decode at a time. It keeps the last file open, since parsing one is slow."""

    def __init__(self, library: Any, stream: CudaStream, cleanup: ExitStack) -> None:
        self._library = library
        self._stream = stream
        self._decoder = create(library, "nvtiffDecoderCreateSimple", after=(stream.pointer,))
        cleanup.callback(library.nvtiffDecoderDestroy, self._decoder, stream.pointer)
        self._params = create(library, "nvtiffDecodeParamsCreate")
        cleanup.callback(library.nvtiffDecodeParamsDestroy, self._params)
        call(library, "nvtiffDecodeParamsSetOutputFormat", self._params, _RGB_I_UINT8)
        self._open_file = cleanup.enter_context(ExitStack())
        self._path: str | None = None

    def decode(self, plan: DecodePlan, out: torch.Tensor) -> None:
        """Writes each box to the top left of its (height, width, 3) part of `out`."""
        if plan.path != self._path:
            self.close_file()
            self._file = create(self._library, "nvtiffStreamOpenFromFile", os.fsencode(plan.path))
            self._open_file.callback(self._library.nvtiffStreamClose, self._file)
            self._path = plan.path
        count = len(plan.boxes)
        pitch = pointer(c_size_t(out.stride(1)))
        regions = (NvTiffRegion * count)(*(NvTiffRegion(plan.directory_offset, *box) for box in plan.boxes))
        images = (NvTiffImage * count)(*(NvTiffImage(pointer(c_void_p(part.data_ptr())), pitch, 1) for part in out))
        call(self._library, "nvtiffDecodeParamsSetRegions", self._params, regions, count)
        with self._stream.finishing():
            call(self._library, "nvtiffDecode", self._file, self._decoder, self._params, images, self._stream.pointer)

    def close_file(self) -> None:
        self._path = None
        self._open_file.close()
