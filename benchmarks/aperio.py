"""Encodes stored tiles as Aperio's scanners do, in two layouts that imagecodecs and Pillow do not write."""

import io
import struct
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np
from PIL import Image

_SOC, _SOD, _EOC = b"\xff\x4f", b"\xff\x93", b"\xff\xd9"
_SIZ, _COD, _PLT, _QCD, _SOT = 0x51, 0x52, 0x58, 0x5C, 0x90
_RESOLUTIONS = 6
_UNSIGNED_8_BIT = 7

_SOI, _EOI = b"\xff\xd8", b"\xff\xd9"
_SOF, _DHT, _SOS, _DQT = 0xC0, 0xC4, 0xDA, 0xDB


class _Plane(NamedTuple):
    """One component, encoded as a grey picture."""

    segments: dict[int, bytes]
    """The body of each marker segment."""
    packets: list[bytes]
    """One for each resolution, coarsest first."""


def encode_rgb_jpeg(pixels: np.ndarray, quality: int) -> tuple[bytes, bytes]:
    """Returns the tables that all tiles of this quality share, and a JPEG stream without them.

    The stream holds RGB, and nothing in it says so. Only the TIFF's photometric tag does.
    """
    data = bytes(imagecodecs.jpeg8_encode(pixels, level=quality, outcolorspace="rgb", optimize=False))
    tables, header = bytearray(), bytearray()
    marker = None
    at = len(_SOI)
    while marker != _SOS:
        marker = data[at + 1]
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        segment = bytearray(data[at:end])
        if marker in (_DQT, _DHT):
            tables += segment
        elif marker in (_SOF, _SOS):
            # libjpeg names the components R, G and B. Aperio numbers them.
            names = slice(10, 19, 3) if marker == _SOF else slice(5, 11, 2)
            segment[names] = range(3)
            header += segment
        at = end
    return _SOI + tables + _EOI, _SOI + header + data[at:]


def encode_422(pixels: np.ndarray, psnr: float = 60) -> bytes:
    """Returns JPEG 2000 with 4:2:2 chroma (TIFF compression 33003). `psnr` is the quality in dB.

    JPEG 2000 codes each component on its own. So Y, Cb and Cr are encoded as three grey pictures, and their packets
    are put under one header (ITU-T T.800, annex A). The sides of the RGB picture must be even and at least 64 px.
    """
    height, width = pixels.shape[:2]
    luma, red, blue = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb))
    planes = [_encode_plane(plane, psnr) for plane in (luma, blue[:, ::2], red[:, ::2])]

    # The order of packets is by resolution, and then by component.
    packets = b"".join(plane.packets[resolution] for resolution in range(_RESOLUTIONS) for plane in planes)
    size = struct.pack(">H8IH", 0, width, height, 0, 0, width, height, 0, 0, len(planes))
    components = bytes([_UNSIGNED_8_BIT, 1, 1, _UNSIGNED_8_BIT, 2, 1, _UNSIGNED_8_BIT, 2, 1])
    header = {
        _SIZ: size + components,
        # The coding style and the quantisation do not depend on a plane's size or content.
        _COD: planes[0].segments[_COD],
        _QCD: planes[0].segments[_QCD],
        # The length of a tile includes this segment and the marker that follows it.
        _SOT: struct.pack(">HIBB", 0, 14 + len(packets), 0, 1),
    }
    segments = [struct.pack(">BBH", 0xFF, marker, 2 + len(body)) + body for marker, body in header.items()]
    return b"".join([_SOC, *segments, _SOD, packets, _EOC])


def _encode_plane(plane: np.ndarray, psnr: float) -> _Plane:
    file = io.BytesIO()
    Image.fromarray(plane).save(
        file,
        "JPEG2000",
        no_jp2=True,
        irreversible=True,
        num_resolutions=_RESOLUTIONS,
        quality_mode="dB",
        quality_layers=[psnr],
        plt=True,  # This lists the length of each packet.
    )
    data = file.getvalue()

    segments = {}
    at = len(_SOC)
    while not data.startswith(_SOD, at):
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        segments[data[at + 1]] = data[at + 4 : end]
        at = end

    body = io.BytesIO(data[at + len(_SOD) :])
    return _Plane(segments, [body.read(length) for length in _packet_lengths(segments[_PLT])])


def _packet_lengths(segment: bytes) -> list[int]:
    """After one byte of index, each length is written seven bits to a byte. The top bit says that more follow."""
    lengths, length = [], 0
    for byte in segment[1:]:
        length = length << 7 | byte & 0x7F
        if byte < 0x80:
            lengths.append(length)
            length = 0
    return lengths
