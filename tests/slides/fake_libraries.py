"""NVIDIA's decoders imitated in host memory: same calls, same structures, decoding by tifffile and OpenJPEG."""

import ctypes
import functools
import os
import struct
import threading
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile


class FakeLibrary:
    """Calls that only make or free a handle succeed. `fault` affects every decode after the first `good_calls`."""

    def __init__(self, fault=None, good_calls=0):
        self.fault = fault
        self.good_calls = good_calls
        self.held = {}
        self.live = set()
        self.released = threading.Event()
        self._lock = threading.Lock()

    def __getattr__(self, name):
        def function(*arguments):
            if "Create" in name:
                self._new(next(one for one in arguments if hasattr(one, "contents")))
            elif "Destroy" in name or "Close" in name:
                self.live.remove(arguments[0].value)
            else:
                assert name == "nvtiffDecodeParamsSetOutputFormat" and arguments[1] == 1
            return 0

        return function

    def _new(self, pointer, value=None):
        with self._lock:
            handle = pointer.contents.value = len(self.held) + 1
            self.held[handle] = value
            self.live.add(handle)

    def _write(self, planes):
        """Writes each (pixels, address, pitch) to memory, and returns the library's status."""
        self.good_calls -= 1
        fault = self.fault if self.good_calls < 0 else None
        if fault == "hang":
            self.released.wait()
        if fault in ("error", "hang"):
            return 6
        for pixels, address, pitch in planes:
            rows = (255 - pixels if fault == "colour" else pixels).reshape(len(pixels), -1)
            memory = (ctypes.c_uint8 * (pitch * (len(rows) - 1) + rows.shape[1])).from_address(address)
            np.ndarray(rows.shape, np.uint8, memory, strides=(pitch, 1))[:] = rows
        return 0


class FakeNvTiff(FakeLibrary):
    def nvtiffStreamOpenFromFile(self, name, pointer):
        self._new(pointer, os.fsdecode(name))
        return 0

    def nvtiffDecodeParamsSetRegions(self, params, regions, count):
        self.held[params.value] = list(struct.iter_unpack("NiiII", bytes(regions)))[:count]
        return 0

    def nvtiffDecode(self, file, decoder, params, images, stream):
        path, planes = self.held[file.value], []
        for (directory, x, y, width, height), image in zip(self.held[params.value], images, strict=True):
            pixels = decoded_level(path, directory, Path(path).stat().st_mtime_ns)[y : y + height, x : x + width]
            assert min(x, y) >= 0 and pixels.shape[:2] == (height, width)
            planes.append((pixels, image.plane_data[0], image.plane_pitch_bytes[0]))
        return self._write(planes)


@functools.lru_cache(maxsize=2)
def decoded_level(path, directory, version):
    """Returns RGB pixels. It avoids OpenSlide, since that is what cdnet compares nvTIFF with."""
    with tifffile.TiffFile(path) as tiff:
        [page] = [page for page in tiff.pages if page.offset == directory]
        pixels = page.asarray()
        tiff.filehandle.seek(page.dataoffsets[0])
        is_subsampled = tiff.filehandle.read(47)[46] > 1
    if page.compression == 33003 and not is_subsampled:  # Otherwise imagecodecs has converted the colours.
        return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    return pixels


class FakeNvJpeg2k(FakeLibrary):
    def nvjpeg2kStreamParse(self, handle, data, length, save_metadata, save_stream, parsed):
        self.held[parsed.value] = data[: length.value]
        return 0

    def nvjpeg2kDecodeImage(self, handle, state, parsed, params, image, stream):
        data, image = self.held[parsed.value], image.contents
        pixels = imagecodecs.jpeg2k_decode(data)
        planes = list(pixels.transpose(2, 0, 1))
        if (across := data[46]) > 1:  # imagecodecs has converted the colours; nvJPEG2000 would not.
            luma, red, blue = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb))
            planes = [luma, blue[:, ::across], red[:, ::across]]
        return self._write([(planes[c], image.pixel_data[c], image.pitch_in_bytes[c]) for c in range(3)])
