"""Slides in the formats that OpenSlide does not read, each written by its format's own library."""

import io

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import Dataset, encaps, uid
from pydicom.dataset import FileMetaDataset

from tests.slides.drawing import stored_tiles

MPP = 1.0
"""A tile is then 448 px, so the files are small."""
SCALE = {"resolution": (1e4 / MPP, 1e4 / MPP), "resolutionunit": "centimeter"}
TILED = {"tile": (128, 128)}


def shrunk(picture, factor):
    height, width = picture.shape[:2]
    return cv2.resize(picture, (width // factor, height // factor), interpolation=cv2.INTER_AREA)


def ycbcr(picture):
    return np.asarray(Image.fromarray(picture).convert("YCbCr"))


def planes(picture):
    return np.moveaxis(picture, 2, 0)


def write_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, **{"photometric": "rgb", "metadata": None} | SCALE | options)
    return str(path)


def write_ome(path, picture, as_channels=False, metadata=(), **options):
    """Writes a pyramid in SubIFDs, and a label. With `as_channels`, each colour has a page of its own."""
    sizes = {"PhysicalSizeX": MPP, "PhysicalSizeY": MPP}
    metadata = {"axes": "CYX" if as_channels else "YXS"} | sizes | dict(metadata)
    options = TILED | {"photometric": "minisblack" if as_channels else "rgb"} | options
    arrange = planes if as_channels else np.asarray
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        tiff.write(arrange(picture), subifds=2, metadata=metadata, **options)
        for factor in (2, 4):
            tiff.write(arrange(shrunk(picture, factor)), subfiletype=1, **options)
        tiff.write(picture[:400, :400], photometric="rgb", metadata={"Name": "label image"})
    return str(path)


def write_qptiff(path, picture, n_dyes=0):
    """Writes the pages in the order of Akoya's scanners: scan, thumbnail, levels, macro and label."""
    common = {"software": "PerkinElmer-QPI", "metadata": None, "compression": "lzw"} | SCALE

    def write(kind, pixels, **options):
        text = f"<PerkinElmer-QPI-ImageDescription><ImageType>{kind}</ImageType></PerkinElmer-QPI-ImageDescription>"
        is_scan = n_dyes and kind.endswith("Resolution")
        for page in [pixels[..., 0]] * n_dyes if is_scan else [pixels]:
            tiff.write(page, description=text, **common, **options)

    with tifffile.TiffWriter(path) as tiff:
        write("FullResolution", picture, **TILED)
        write("Thumbnail", shrunk(picture, 8), subfiletype=1)
        write("ReducedResolution", shrunk(picture, 2), subfiletype=1, **TILED)
        write("ReducedResolution", shrunk(picture, 4), subfiletype=1)
        write("Overview", picture[:400, :400])
        write("Label", picture[:100, :100])
    return str(path)


def write_picture(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)
    return str(path)


def write_czi(path, picture, compression="uncompressed:", places=({},)):
    """Writes a mosaic of two subblocks away from the origin, once for each place, such as a scene or a plane."""
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(path), compression_options=compression) as file:
        for place in places:
            for left, part in ((0, picture[:, :500]), (500, picture[:, 500:])):
                file.write(np.ascontiguousarray(part[..., ::-1]), location=(left - 3000, 700), **place)
        file.write_metadata(scale_x=MPP * 1e-6, scale_y=MPP * 1e-6)
    return str(path)


def _jpeg(pixels):
    Image.fromarray(pixels).save(data := io.BytesIO(), "JPEG", quality=95, subsampling="4:4:4")
    return data.getvalue()


_FRAME_ENCODERS = {
    uid.JPEGBaseline8Bit: _jpeg,
    uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(ycbcr(pixels), codecformat="j2k", mct=False),
    uid.ExplicitVRLittleEndian: lambda pixels: ycbcr(pixels).tobytes(),
}


def write_dicom(folder, picture, syntax=uid.JPEGBaseline8Bit, sparse=False, profile=None, **more):
    """Writes two levels in YBR_FULL, and returns the smaller one's file. A sparse series lists its frames backwards."""
    folder.mkdir()
    series = uid.generate_uid()
    for factor in (1, 2):
        level = shrunk(picture, factor)
        frames = list(map(_FRAME_ENCODERS[syntax], map(np.ascontiguousarray, stored_tiles(level, 128))))
        height, width = level.shape[:2]
        tags = _dataset(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=uid.generate_uid(),
            SeriesInstanceUID=series,
            ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            TotalPixelMatrixRows=height,
            TotalPixelMatrixColumns=width,
            Rows=128,
            Columns=128,
            NumberOfFrames=len(frames),
            SamplesPerPixel=3,
            PhotometricInterpretation="YBR_FULL",
            PlanarConfiguration=0,
            PixelRepresentation=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
            DimensionOrganizationType="TILED_SPARSE" if sparse else "TILED_FULL",
            OpticalPathSequence=[_dataset(ICCProfile=profile)],
            SharedFunctionalGroupsSequence=[
                _dataset(PixelMeasuresSequence=[_dataset(PixelSpacing=[MPP * factor / 1000] * 2)])
            ],
        )
        tags.update(_dataset(**more))
        if sparse:
            corners = [(x, y) for y in range(1, height + 1, 128) for x in range(1, width + 1, 128)]
            tags.PerFrameFunctionalGroupsSequence = [_frame_position(*corner) for corner in reversed(corners)]
            frames.reverse()
        tags.file_meta = FileMetaDataset()
        tags.file_meta.TransferSyntaxUID = syntax
        tags.add_new("PixelData", "OB", encaps.encapsulate(frames) if syntax.is_compressed else b"".join(frames))
        tags.save_as(path := folder / f"{factor}.dcm", enforce_file_format=True)
    return str(path)


def _frame_position(x, y):
    position = _dataset(ColumnPositionInTotalImagePixelMatrix=x, RowPositionInTotalImagePixelMatrix=y)
    return _dataset(PlanePositionSlideSequence=[position])


def _dataset(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset
