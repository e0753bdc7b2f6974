"""A DICOM series of whole-slide images, through pydicom. Each file is a level, and each frame a stored tile."""

import os
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
import pydicom
from pydicom import encaps, uid

from cdnet.errors import Refusal
from cdnet.slides.pyramid import listed_level, true_levels
from cdnet.slides.sources import samples
from cdnet.slides.sources.base import (
    CONVERT,
    WHITE,
    Damaged,
    Level,
    cut_short,
    not_bright_field,
    parsing,
    refuse_large_piece,
    several,
    stated,
)
from cdnet.slides.sources.blocks import BlockSource, read_bytes
from cdnet.slides.tiff import ceil_div

_UNCOMPRESSED = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_SYNTAXES = (*_UNCOMPRESSED, uid.JPEGBaseline8Bit, *uid.JPEG2000TransferSyntaxes)
_COLOUR_SPACES = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")
_ITEM_HEADER_BYTES = 8
_ABSENT = -1


class PydicomSource(BlockSource):
    name = "pydicom"

    def __init__(self, path: str) -> None:
        super().__init__()
        with ExitStack() as opened, parsing("DICOM"), warnings.catch_warnings(action="ignore"):
            found = [_Frames(opened.enter_context(file.open("rb"))) for file in _levels_of_series(Path(path))]
            if not found:
                raise Refusal("unreadable: its DICOM series has no scan, only such pictures as a label.")
            self._frames = sorted(found, key=lambda frames: -frames.size[0])
            full = self._frames[0]
            if (n_scans := sum(frames.size == full.size for frames in found)) > 1:
                raise several(n_scans, "full-resolution images in its series, which may be scenes or focal planes")
            self.properties = full.properties
            self._opened = opened.pop_all()
        listed = [listed_level(index, full.size, frames.size) for index, frames in enumerate(self._frames)]
        self.levels = true_levels(listed, [(frames.block_width, frames.block_height) for frames in self._frames])

    def blocks(self, level: Level) -> "_Frames":
        return self._frames[level.index]

    def icc_profile(self) -> bytes | None:
        return self._frames[0].profile

    def close(self) -> None:
        self._opened.close()


def _levels_of_series(path: Path) -> list[Path]:
    """Returns the files beside this one that hold a level of the same series."""

    def header(file: Path) -> pydicom.Dataset:
        return pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["SeriesInstanceUID", "ImageType"])

    series = header(path).SeriesInstanceUID
    files = {}
    for file in sorted(path.parent.iterdir()):
        if file.suffix.lower() == ".dcm" and not file.name.startswith("."):
            with suppress(Exception):  # The search for slides reports such a file as a slide of its own.
                tags = header(file)
                if tags.SeriesInstanceUID == series and "VOLUME" in tags.ImageType:
                    files[file.resolve()] = file
    return list(files.values())


class _Frames:
    """The frames of one file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        tags = pydicom.dcmread(file, stop_before_pixels=True)
        _refuse_unsupported(tags)
        self._syntax = tags.file_meta.TransferSyntaxUID
        self._is_ycbcr = tags.PhotometricInterpretation.startswith("YBR_FULL")
        self._is_planar = tags.get("PlanarConfiguration") == 1
        self.size = int(tags.TotalPixelMatrixColumns), int(tags.TotalPixelMatrixRows)
        self.block_width, self.block_height = int(tags.Columns), int(tags.Rows)
        refuse_large_piece("a frame", self.block_width, self.block_height, 3)
        self._bounds = self._frame_bounds(int(tags.get("NumberOfFrames", 1)))
        self._numbers = self._frame_numbers(tags)

        optical_path = _first(tags, "OpticalPathSequence")
        self.profile = optical_path.get("ICCProfile")
        measures = _first(_first(tags, "SharedFunctionalGroupsSequence"), "PixelMeasuresSequence")
        down, across = [1000 * float(mm) for mm in measures.get("PixelSpacing") or ()] or (None, None)
        self.properties = stated("dicom", across, down, optical_path.get("ObjectiveLensPower"))

    def decode(self, row: int, column: int) -> np.ndarray:
        shape = self.block_height, self.block_width, 3
        number = self._numbers.item(row, column)
        if number == _ABSENT:
            return np.full(shape, WHITE, np.uint8)
        start, end = self._bounds[number].tolist()
        data = read_bytes(self._file, start, end - start)
        pixels = np.empty(shape, np.uint8)  # Given this, a decoder rejects a frame that declares another size.
        try:
            if self._syntax == uid.JPEGBaseline8Bit:
                # Converters tag Aperio's RGB tiles as YBR_FULL, so a frame's own markers come first there.
                colours = None if self._is_ycbcr else "RGB"
                return imagecodecs.jpeg8_decode(data, colorspace=colours, outcolorspace="RGB", out=pixels)
            if self._syntax not in _UNCOMPRESSED:
                imagecodecs.jpeg2k_decode(data, out=pixels)
            elif self._is_planar:
                pixels[:] = np.frombuffer(data, np.uint8).reshape(3, *shape[:2]).transpose(1, 2, 0)
            else:
                pixels[:] = np.frombuffer(data, np.uint8).reshape(shape)
        except (RuntimeError, ValueError) as error:
            raise Damaged(str(error)) from error
        is_ycbcr = self._is_ycbcr and (self._syntax in _UNCOMPRESSED or samples.jpeg2000_stays_ycbcr(data))
        return samples.from_ycbcr(pixels) if is_ycbcr else pixels

    def _frame_bounds(self, n_frames: int) -> np.ndarray:
        """Returns where each frame starts and ends in the file, whose position must be at the pixel data."""
        file = self._file
        file_size = os.fstat(file.fileno()).st_size
        start = file.seek(8 if self._syntax.is_implicit_VR else 12, os.SEEK_CUR)
        if start + n_frames > file_size:
            raise cut_short(file_size)
        if self._syntax in _UNCOMPRESSED:
            edges = start + 3 * self.block_width * self.block_height * np.arange(n_frames + 1)
            bounds = np.stack([edges[:-1], edges[1:]], axis=1)
        else:
            _, (_, *items) = encaps.parse_fragments(file)  # The first item is a table of offsets.
            if not items:
                raise cut_short(file_size)
            last_length = int.from_bytes(os.pread(file.fileno(), 4, items[-1] + 4), "little")
            starts = np.array(items) + _ITEM_HEADER_BYTES
            bounds = np.stack([starts, [*items[1:], starts[-1] + last_length]], axis=1)
        if len(bounds) < n_frames or bounds[-1, 1] > file_size:
            raise cut_short(file_size)
        if len(bounds) > n_frames:
            raise Refusal(f"unsupported: its DICOM frames are split into fragments. {CONVERT}")
        return bounds

    def _frame_numbers(self, tags: pydicom.Dataset) -> np.ndarray:
        """Returns the number of the frame in each row and column."""
        grid = ceil_div(self.size[1], self.block_height), ceil_div(self.size[0], self.block_width)
        groups = tags.get("PerFrameFunctionalGroupsSequence")
        if tags.get("DimensionOrganizationType") == "TILED_FULL" or not groups:
            return np.arange(len(self._bounds)).reshape(grid)
        numbers = np.full(grid, _ABSENT)
        for number, group in enumerate(groups[: len(self._bounds)]):
            position = group.PlanePositionSlideSequence[0]
            row, below = divmod(position.RowPositionInTotalImagePixelMatrix - 1, self.block_height)
            column, beside = divmod(position.ColumnPositionInTotalImagePixelMatrix - 1, self.block_width)
            if below or beside or min(row, column) < 0 or numbers[row, column] != _ABSENT:
                raise Refusal(f"unsupported: its DICOM frames overlap, as focal planes do, or form no grid. {CONVERT}")
            numbers[row, column] = number
        return numbers


def _refuse_unsupported(tags: pydicom.Dataset) -> None:
    syntax = tags.file_meta.TransferSyntaxUID
    colours = tags.PhotometricInterpretation
    n_planes = tags.get("TotalPixelMatrixFocalPlanes") or 1
    n_paths = tags.get("NumberOfOpticalPaths") or 1
    if n_planes > 1:
        raise several(n_planes, "focal planes (a z-stack)")
    if colours.startswith("MONOCHROME"):
        raise not_bright_field("its DICOM images are monochrome")
    if n_paths > 1:
        raise several(n_paths, "optical paths")
    if "ConcatenationUID" in tags:
        raise Refusal(f"unsupported: a DICOM level in {colours} is split over several files. {CONVERT}")
    is_subsampled = syntax in _UNCOMPRESSED and colours == "YBR_FULL_422"
    if syntax not in _SYNTAXES or colours not in _COLOUR_SPACES or tags.BitsAllocated != 8 or is_subsampled:
        raise Refusal(f"unsupported: DICOM in {tags.BitsAllocated}-bit {colours}, as '{syntax.name}'. {CONVERT}")


def _first(tags: pydicom.Dataset, sequence: str) -> pydicom.Dataset:
    """Returns the first item of a sequence, which is empty if there is none."""
    return (tags.get(sequence) or [pydicom.Dataset()])[0]
