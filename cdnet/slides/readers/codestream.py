"""JPEG 2000 codestreams (ITU-T T.800, annex A), rewritten without decoding them."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from cdnet.slides.readers.base import Damaged
from cdnet.slides.tiff import ceil_div

_SOC, _SOD, _EOC = b"\xff\x4f", b"\xff\x93", b"\xff\xd9"
_SIZ, _COD, _QCD, _SOT = 0x51, 0x52, 0x5C, 0x90
_OPTIONAL_SEGMENTS = (0x55, 0x57, 0x58, 0x64)
"""Length indexes and comments, which a decoder can do without."""
_LRCP, _RLCP, _RPCL = 0, 1, 2
ZERO_RUN = bytes(128)
"""Compressed data does not hold this many zeros in a row, but an interrupted download or copy does."""
_STRAY_MARKER = re.compile(rb"\xff[\x90\x93-\xff]")
"""An encoder never writes these. They reveal overwritten data, which would otherwise decode without an error."""


class Irregular(Exception):
    """A codestream that may be valid, but whose layout these rewrites do not cover."""


@dataclass(frozen=True)
class Codestream:
    """One tile in one part, with one coding style for all components. Fields are the bodies of marker segments."""

    siz: bytes
    cod: bytes
    qcd: bytes
    packets: bytes

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Raises `Damaged` for damaged data, and `Irregular` for an uncommon layout."""
        segments, packets = _split(data)
        if segments.keys() != {_SIZ, _COD, _QCD, _SOT}:
            raise Irregular
        if not segments[_QCD]:
            raise Damaged("corrupt JPEG 2000 header")
        stream = cls(segments[_SIZ], segments[_COD], segments[_QCD], packets)
        width, height, x, y, tile_width, tile_height = struct.unpack_from(">6I", stream.siz, 2)
        is_one_tile = x == y == 0 and tile_width >= width and tile_height >= height
        has_raw_or_ht_passes = stream.cod[8] & 0x41
        if not is_one_tile or has_raw_or_ht_passes:
            raise Irregular
        stray = _STRAY_MARKER.search(stream.packets)
        if stray:
            if stream.packets.startswith(b"\xff\x90\x00\x0a", stray.start()) or stream.cod[0] & 2:
                raise Irregular  # A second tile part, or numbered packets.
            raise Damaged("corrupt JPEG 2000 data")
        if ZERO_RUN in stream.packets and stream.most_packets < len(ZERO_RUN):  # An empty packet is a zero too.
            raise Damaged("JPEG 2000 data overwritten with zeros")
        return stream

    @property
    def size(self) -> tuple[int, int]:
        return struct.unpack_from(">2I", self.siz, 2)

    @property
    def halvings(self) -> int:
        return self.cod[5]

    @property
    def subsampling(self) -> tuple[int, int]:
        """The factors by which the two chroma components are subsampled, across and down."""
        return self.siz[40], self.siz[41]

    @property
    def is_ordinary_8_bit(self) -> bool:
        """Whether samples are unsigned 8-bit, luma has the full size, and the two chroma components are alike."""
        return self.siz[36:40] == b"\x07\x01\x01\x07" and self.siz[39:42] == self.siz[42:45]

    @property
    def layers(self) -> int:
        return int.from_bytes(self.cod[2:4])

    @property
    def most_packets(self) -> int:
        """The largest possible number of packets, which is one for each component, layer and precinct."""
        width, height = self.size
        precinct_sizes = self.cod[10:] or b"\xff" * (self.halvings + 1)
        precincts = 0
        for halvings, exponents in enumerate(reversed(precinct_sizes)):
            down, across = divmod(exponents, 16)
            precincts += ceil_div(width, 2 ** (halvings + across)) * ceil_div(height, 2 ** (halvings + down))
        return 3 * self.layers * precincts

    def reduced(self, halvings: int) -> "Codestream":
        """Returns the same packets, declared as a smaller picture with fewer resolutions, so a decoder stops early."""
        if halvings == 0:
            return self
        coarse_first = self.cod[1] in (_RLCP, _RPCL) or (self.cod[1] == _LRCP and self.layers == 1)
        if not coarse_first or halvings > self.halvings:
            raise Irregular
        width, height = (ceil_div(side, 2**halvings) for side in self.size)
        precincts = self.cod[10:-halvings]
        bytes_per_band = {0: 1, 1: 0, 2: 2}.get(self.qcd[0] & 0x1F, 0)
        return Codestream(
            siz=_resized(self.siz, width, height, n_tiles=1),
            cod=self.cod[:5] + bytes([self.halvings - halvings]) + self.cod[6:10] + precincts,
            qcd=self.qcd[: len(self.qcd) - 3 * halvings * bytes_per_band],
            packets=self.packets,
        )

    def to_bytes(self) -> bytes:
        return _assemble({_SIZ: self.siz, _COD: self.cod, _QCD: self.qcd}, [self.packets])


def join(streams: Sequence[Codestream]) -> bytes:
    """Returns one codestream whose tiles, from top to bottom, are these pictures.

    Wavelets and code blocks are laid out from the corner of the whole picture. Only when the height is a power of two
    does every tile get the layout that it was encoded with.
    """
    first = streams[0]
    width, height = first.size
    alike = all((one.siz, one.cod, one.qcd) == (first.siz, first.cod, first.qcd) for one in streams)
    if not alike or height.bit_count() != 1 or height // first.subsampling[1] < 1 << first.halvings:
        raise Irregular
    siz = _resized(first.siz, width, height, len(streams))
    return _assemble({_SIZ: siz, _COD: first.cod, _QCD: first.qcd}, [one.packets for one in streams])


class MainHeader(NamedTuple):
    width: int
    height: int
    halvings: int
    components: bytes
    """The depth and subsampling of each component."""
    coding_style: bytes

    @property
    def is_subsampled(self) -> bool:
        return self.components[4:6] != b"\x01\x01"


def main_header(data: bytes) -> MainHeader:
    """Returns the header of a codestream of any layout, or raises `Damaged`."""
    segments, _ = _split(data)
    width, height = struct.unpack_from(">2I", segments[_SIZ], 2)
    return MainHeader(width, height, segments[_COD][5], segments[_SIZ][36:], segments[_COD])


def _split(data: bytes) -> tuple[dict[int, bytes], bytes]:
    """Returns the marker segments before the first packet, and the packets."""
    end = data.rfind(_EOC)
    segments = {}
    at = len(_SOC)
    while not data.startswith(_SOD, at):
        if at + 4 > end or data[at] != 0xFF:
            raise Damaged("corrupt or incomplete JPEG 2000 codestream")
        code = data[at + 1]
        length = int.from_bytes(data[at + 2 : at + 4])
        if code not in _OPTIONAL_SEGMENTS:
            segments[code] = data[at + 4 : at + 2 + length]
        at += 2 + length
    if not data.startswith(_SOC) or len(segments.get(_SIZ, b"")) != 45 or len(segments.get(_COD, b"")) < 10:
        raise Damaged("corrupt JPEG 2000 header")
    return segments, data[at + 2 : end]


def _resized(siz: bytes, width: int, height: int, n_tiles: int) -> bytes:
    """Returns a SIZ segment that describes a column of tiles of this size."""
    return siz[:2] + struct.pack(">8I", width, height * n_tiles, 0, 0, width, height, 0, 0) + siz[34:]


def _assemble(header: dict[int, bytes], tiles: Sequence[bytes]) -> bytes:
    pieces = [_SOC, *(_segment(code, body) for code, body in header.items())]
    for number, packets in enumerate(tiles):
        pieces += [_segment(_SOT, struct.pack(">HIBB", number, len(packets) + 14, 0, 1)), _SOD, packets]
    return b"".join([*pieces, _EOC])


def _segment(code: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, code, len(body) + 2) + body
