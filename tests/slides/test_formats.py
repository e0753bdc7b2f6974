"""Each format gives the tiles and pixels of a control, or is refused with its true cause."""

import struct
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import uid

from cdnet.errors import Refusal
from cdnet.slides.gpu.plans import encoding_of, plan_chunk
from cdnet.slides.jobs import TileSource
from cdnet.slides.readers.base import Damaged
from cdnet.slides.readers.choose import open_reader
from cdnet.slides.slide import Box, Slide
from cdnet.slides.sources import base, tiff_pages
from cdnet.slides.thumbnail import read_thumbnails
from tests.slides.drawing import PURPLE, cells, damage, error, glass, index, paint, read
from tests.slides.writers import (
    MPP,
    TILED,
    planes,
    shrunk,
    write_czi,
    write_dicom,
    write_ome,
    write_picture,
    write_qptiff,
    write_tiff,
    ycbcr,
)

pytestmark = pytest.mark.filterwarnings("error:.*in place of a faster reader")

PICTURE = paint(paint(glass(904, 456), 448, 0, 456, 456), 600, 100, 120, 200, PURPLE)
"""One tile of glass, and one of tissue to its right."""
DEEP = PICTURE.astype(np.uint16) * 257
TWELVE_BIT = np.rint(PICTURE * (4095 / 255)).astype(np.uint16)
IN_PALETTE = Image.fromarray(PICTURE).quantize(method=Image.Quantize.FASTOCTREE)
COLOUR_MAP = np.resize(IN_PALETTE.getpalette(), (256, 3)).T.astype(np.uint16) * 257
TRANSPARENT = np.dstack([PICTURE, np.full(PICTURE.shape[:2], 255, np.uint8)])
TRANSPARENT[:8, :8] = 0
BGR_NAMES = {"Channel": {"Name": ["Blue", "Green", "Red"]}}
JPEG = {"compression": "jpeg", "compressionargs": {"level": 95}}
JPEG2000 = {"compression": "jpeg2000", "compressionargs": {"level": 50}}


def tiff(pixels=PICTURE, **options):
    return partial(write_tiff, pixels=pixels, **options)


def ome(picture=PICTURE, **options):
    return partial(write_ome, picture=picture, **options)


def dicom(**options):
    return partial(write_dicom, picture=PICTURE, **options)


LOSSLESS = {
    "control.tif": tiff(**TILED),
    "strips.tif": tiff(compression="lzw", predictor=True, rowsperstrip=50),
    "one-strip.tif": tiff(compression="zlib", rowsperstrip=456),
    "one-raw-strip.tif": tiff(rowsperstrip=456),
    "libtiff.tif": partial(write_picture, pixels=PICTURE, compression="packbits", dpi=(25400, 25400)),
    "big-endian.btf": tiff(DEEP, byteorder=">", bigtiff=True, rowsperstrip=37),
    "deep-tiles.tif": tiff(DEEP, byteorder=">", compression="zstd", **TILED),
    "12-bit.tif": tiff(TWELVE_BIT, extratags=[(281, "H", 3, (4095,) * 3)]),
    "float.tif": tiff(PICTURE / np.float32(255)),
    "planes.tif": tiff(planes(PICTURE), planarconfig="separate", compression="zstd", **TILED),
    "raw-planes.tif": tiff(planes(PICTURE), planarconfig="separate"),
    "jpegxl.tif": tiff(compression="jpegxl", compressionargs={"effort": 1, "lossless": True}, **TILED),
    "alpha.tif": tiff(TRANSPARENT, extrasamples=["unassalpha"], **TILED),
    "cmyk.tif": tiff(np.dstack([~PICTURE, 0 * PICTURE[..., 0]]), photometric="separated"),
    "imagej.tif": tiff(imagej=True, resolution=(1, 1), resolutionunit=None, metadata={"unit": "um"}),
    "imagescope.tif": tiff(description="Aperio Image Library|AppMag = 10|MPP = 1.0", resolution=(72, 72)),
    "channels.ome.tif": ome(as_channels=True),
    "bgr.ome.tif": ome(PICTURE[..., ::-1].copy(), as_channels=True, metadata=BGR_NAMES, compression="zstd"),
    "12-bit.ome.tif": ome(TWELVE_BIT, metadata={"SignificantBits": 12}),
    "a.qptiff": partial(write_qptiff, picture=PICTURE),
    "a.png": partial(write_picture, pixels=TRANSPARENT, compress_level=1),
    "a.czi": partial(write_czi, picture=PICTURE),
    "deep.czi": partial(write_czi, picture=DEEP, compression="zstd1:"),
}
LOSSY = {
    "jpeg-strips.tif": tiff(rowsperstrip=64, **JPEG),
    "jpeg2000.tif": tiff(**JPEG2000, **TILED),
    "webp.tif": tiff(compression="webp", compressionargs={"level": 98, "lossless": False, "method": 0}, **TILED),
    "palette.tif": tiff(np.asarray(IN_PALETTE), photometric="palette", colormap=COLOUR_MAP),
    "ycbcr.tif": tiff(ycbcr(PICTURE), photometric="ycbcr", subsampling=(1, 1), compression="zstd"),
    "jpeg.ome.tif": ome(**JPEG),
    "a.JPG": partial(write_picture, pixels=PICTURE, quality=95),
    "dicom": dicom(),
    "dicom-jpeg2000": dicom(syntax=uid.JPEG2000Lossless),
    "dicom-sparse": dicom(syntax=uid.ExplicitVRLittleEndian, sparse=True),
}


@pytest.mark.parametrize("name", LOSSLESS | LOSSY)
def test_each_format_gives_the_controls_tiles_and_pixels(tmp_path, name):
    path = (LOSSLESS | LOSSY)[name](tmp_path / name)
    states_no_scale = name in ("a.png", "a.JPG")
    found = index(path, mpp=MPP if states_no_scale else None)
    assert (found.reason, found.size, cells(found)) == (None, 448, {(1, 0)})

    expected = np.asarray(IN_PALETTE.convert("RGB")) if "palette" in name else PICTURE.copy()
    if name in ("alpha.tif", "a.png"):
        expected[:8, :8] = 255
    with Slide(path, lazy=True) as slide:
        downsamples = [1, 2, 4] if "ome" in name or "qptiff" in name else [1, 2] if "dicom" in name else [1]
        assert [level.downsample for level in slide.levels] == downsamples
        for level in slide.levels:
            box = Box(0, 0, level.width + 5, level.height + 5)
            pixels = open_reader(slide, level, level.downsample).read(box)
            assert (pixels[-5:] == 255).all() and (pixels[:, -5:] == 255).all()
            difference = error(pixels[:-5, :-5], shrunk(expected, int(level.downsample)))
            assert difference <= (1.5 if name in LOSSY else 0.2 * (level.index > 0))


def test_the_real_files_show_the_same_tissue_as_their_original(shared):
    original = read(shared / "data/slides/CMU-1-Small-Region.svs", [(898, 898)])[0]
    assert np.array_equal(read(min(shared.glob("data/slides/dicom_ybr_full/*")), [(898, 898)])[0], original)
    webp = read(shared / "data/field/CMU-1-Small-Region.webp.tiff", [(898, 898)], mpp=0.499)[0]
    assert error(shrunk(webp, 16), shrunk(original, 16)) < 3


@pytest.mark.parametrize(("options", "reader", "method"), [(JPEG, "jpeg", "nvtiff"), (JPEG2000, "jpeg2000", "joined")])
def test_the_fast_readers_take_an_ome_pyramid(tmp_path, options, reader, method):
    source = TileSource(write_ome(tmp_path / "a.ome.tif", PICTURE, **options), 256, 128)
    with Slide(source.path) as slide:
        assert [open_reader(slide, level, 8).name for level in slide.levels] == [reader] * 3
    with tifffile.TiffFile(source.path) as file:
        assert encoding_of(source)
        assert plan_chunk(source, np.array([(448, 0)]), method).directory_offset == file.pages[0].subifds[0]


def test_cropped_stored_tiles_are_not_taken_for_damage(tmp_path):
    corners = [(x, y) for y in range(0, 456, 128) for x in range(0, 904, 128)]
    tiles = (imagecodecs.jpeg8_encode(PICTURE[y : y + 128, x : x + 128].copy(), 95) for x, y in corners)
    path = write_tiff(tmp_path / "a.ome.tif", tiles, shape=PICTURE.shape, dtype="u1", metadata={}, **JPEG, **TILED)
    with Slide(path) as slide, pytest.warns(UserWarning, match="tifffile reads some slides.*cropped"):
        assert error(open_reader(slide, slide.levels[0], 1).read(Box(0, 0, 904, 456)), PICTURE) < 1.5


@pytest.mark.parametrize("subifds", [None, 1])
def test_a_much_smaller_level_is_found(tmp_path, subifds):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(PICTURE, subifds=subifds, compression="zstd", **TILED)
        file.write(shrunk(PICTURE, 8), subfiletype=1, compression="zstd", **TILED)
    with Slide(str(path)) as slide:
        assert [level.downsample for level in slide.levels] == [1, 8]


@pytest.mark.parametrize(("size", "unit", "mpp"), [(500, "nm", 0.5), (0.001, "mm", 1), (1, "pixel", None)])
def test_an_ome_scale_has_a_unit(tmp_path, size, unit, mpp):
    metadata = {f"PhysicalSize{axis}{end}": value for axis in "XY" for end, value in (("", size), ("Unit", unit))}
    assert index(write_ome(tmp_path / "a.ome.tif", PICTURE, metadata=metadata)).mpp == mpp


def two_ome_scenes(path):
    with tifffile.TiffWriter(path) as file:
        file.write(PICTURE)
        file.write(PICTURE[:, :400])
    return path


GREY = PICTURE[..., 0]
DYES = {"Channel": {"Name": ["DAPI", "FITC", "Cy3"], "ExcitationWavelength": [353, 495, 548]}}
REFUSED = {
    "z.ome.tif": (tiff(np.stack([PICTURE] * 3), metadata={"axes": "ZYXS"}), "3 focal planes"),
    "z.tif": (tiff(np.stack([GREY] * 3), photometric="minisblack"), "3 full-resolution pages"),
    "scenes.ome.tif": (two_ome_scenes, "2 full-resolution pages"),
    "dyes.ome.tif": (ome(as_channels=True, metadata=DYES), "fluorescence"),
    "dark.ome.tif": (ome(~PICTURE // 4, as_channels=True), "fluorescence"),
    "five.ome.tif": (tiff(np.stack([GREY] * 5), photometric="minisblack", metadata={"axes": "CYX"}), "5 channels"),
    "dyes.qptiff": (partial(write_qptiff, picture=PICTURE, n_dyes=3), "fluorescence"),
    "unstated-depth.tif": (tiff(TWELVE_BIT), "true bit depth"),
    "lab.tif": (tiff(photometric="cielab"), "colour space CIELAB"),
    "signed.tif": (tiff(PICTURE.astype(np.int16)), "int16"),
    "a.png": (partial(write_picture, pixels=PICTURE, dpi=(50800, 50800)), "no scale"),
    "z-dicom": (dicom(TotalPixelMatrixFocalPlanes=3), "3 focal planes"),
    "grey-dicom": (dicom(PhotometricInterpretation="MONOCHROME2"), "fluorescence"),
    "scenes.czi": (partial(write_czi, picture=PICTURE, places=[{"scene": 0}, {"scene": 1}]), "2 scenes"),
    "z.czi": (partial(write_czi, picture=PICTURE, places=[{"plane": {"Z": z}} for z in (0, 1)]), "2 focal planes"),
    "grey.czi": (partial(write_czi, picture=PICTURE[..., :1]), "fluorescence"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_sound_file_is_refused_with_its_true_cause(tmp_path, name):
    write, cause = REFUSED[name]
    found = index(write(tmp_path / name))
    assert found.status == "failed" and cause in found.reason and "cut short" not in found.reason


@pytest.mark.parametrize("name", ["strips.tif", "one-raw-strip.tif", "channels.ome.tif", "a.png", "a.czi", "dicom"])
def test_half_a_file_is_called_cut_short(tmp_path, name):
    path = Path((LOSSLESS | LOSSY)[name](tmp_path / name))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut short" in index(path, mpp=MPP).reason


@pytest.mark.parametrize("how", ["empty", "noise"])
def test_a_damaged_stored_tile_costs_only_what_it_touches(tmp_path, how):
    with Slide(damage(write_tiff(tmp_path / "a.tif", PICTURE, compression="zstd", **TILED), [(0, 0)], how)) as slide:
        reader = open_reader(slide, slide.levels[0], 1)
        with pytest.raises(Damaged):
            reader.read(Box(100, 100, 50, 50))
        assert np.array_equal(reader.read(Box(128, 0, 50, 50)), PICTURE[:50, 128:178])


def test_a_czi_asks_for_its_extra(tmp_path, monkeypatch):
    path = write_czi(tmp_path / "a.czi", PICTURE)
    monkeypatch.setitem(sys.modules, "pylibCZIrw", None)
    assert "install cdnet's czi extra" in index(path).reason


def test_a_czi_pyramid_is_read(tmp_path):
    """Zeiss's writer makes no pyramid. So a small subblock is written, and then declared to cover the whole scan."""
    czi = pytest.importorskip("pylibCZIrw.czi")
    small = shrunk(PICTURE, 2) - 9
    with czi.create_czi(str(path := tmp_path / "a.czi")) as file:
        for pixels in (PICTURE, small):
            file.write(np.ascontiguousarray(pixels[..., ::-1]))
        file.write_metadata()
    data = path.read_bytes()
    for axis, side in ((b"X", 452), (b"Y", 228)):
        data = data.replace(struct.pack("<4sii", axis, 0, side), struct.pack("<4sii", axis, 0, 2 * side))
    path.write_bytes(data)
    with Slide(str(path)) as slide:
        assert [level.downsample for level in slide.levels] == [1, 2]
        for level, pixels in zip(slide.levels, (PICTURE, small), strict=True):
            assert np.array_equal(slide.source.read(level, Box(300, 40, 100, 90)), pixels[40:130, 300:400])


@pytest.mark.parametrize("name", ["one-strip.tif", "a.png", "a.czi"])
def test_a_piece_that_must_be_decoded_whole_has_a_limit(tmp_path, name, monkeypatch):
    monkeypatch.setattr(base, "MOST_BYTES_AT_ONCE", 500_000)
    assert index(LOSSLESS[name](tmp_path / name)).reason.startswith("too large")
    assert index(LOSSLESS["one-raw-strip.tif"](tmp_path / "raw.tif")).status == "ok"


@pytest.mark.parametrize("name", ["strips.tif", "big-endian.btf"])
def test_wide_strips_are_kept_in_parts(tmp_path, name, monkeypatch):
    monkeypatch.setattr(tiff_pages, "_STRIP_BLOCK_WIDTH", 250)
    with Slide(LOSSLESS[name](tmp_path / name)) as slide:
        assert np.array_equal(slide.source.read(slide.levels[0], Box(240, 30, 664, 426)), PICTURE[30:, 240:])


def test_a_large_box_is_decoded_in_pieces(tmp_path, monkeypatch):
    with Slide(write_tiff(tmp_path / "a.tif", PICTURE, **TILED)) as slide:
        reader, box = open_reader(slide, slide.levels[0], 4, "openslide"), Box(3, 5, 220, 100)
        whole = reader.read(box)
        monkeypatch.setattr("cdnet.slides.readers.base._PIECE_PX", 128)
        tracemalloc.start()
        try:
            assert np.array_equal(reader.read(box), whole)
            assert tracemalloc.get_traced_memory()[1] < PICTURE.nbytes / 3
        finally:
            tracemalloc.stop()


PROFILE = imagecodecs.cms_profile("adobergb")
WITH_PROFILE = {
    "ordinary.tif": tiff(iccprofile=PROFILE, **JPEG, **TILED),
    "a.svs": tiff(iccprofile=PROFILE, description="Aperio Image|AppMag = 10|MPP = 1.0", **JPEG, **TILED),
    "strips.tif": tiff(iccprofile=PROFILE),
    "a.png": partial(write_picture, pixels=PICTURE, icc_profile=PROFILE, compress_level=1),
    "dicom": dicom(profile=PROFILE),
}


@pytest.mark.parametrize("name", WITH_PROFILE)
def test_a_profile_is_applied_on_request(tmp_path, name):
    path = WITH_PROFILE[name](tmp_path / name)
    [plain], [converted] = (read(path, [(8, -400)], mpp=0.5, apply_icc=wanted) for wanted in (False, True))
    profiles = PROFILE, imagecodecs.cms_profile("srgb")
    expected = imagecodecs.cms_transform(plain.copy(), *profiles, colorspace="rgb", outcolorspace="rgb")
    assert error(plain[400:856], PICTURE[:, 8:]) < 1.5
    assert error(converted, expected) < 0.3 < 1 < error(converted, plain)


def test_heat_maps_get_the_converted_pixels_and_the_gpu_does_not(tmp_path):
    path = WITH_PROFILE["a.svs"](tmp_path / "a.svs")
    plain, converted = (read_thumbnails(path, {0: (448, 0)}, 448, "auto", wanted) for wanted in (False, True))
    assert np.array_equal(converted.squares[0], read(path, [(448, 0)], apply_icc=True)[0])
    assert error(converted.overview, plain.overview) > 1
    assert encoding_of(TileSource(path, 448)) and not encoding_of(TileSource(path, 448, apply_icc=True))


def test_a_missing_profile_changes_nothing_and_a_damaged_one_is_named(tmp_path):
    path = write_tiff(tmp_path / "none.tif", PICTURE, **TILED)
    assert np.array_equal(read(path, [(448, 0)], apply_icc=True), read(path, [(448, 0)]))
    assert not index(path).has_icc_profile

    path = write_tiff(tmp_path / "damaged.tif", PICTURE, iccprofile=PROFILE[:50], **TILED)
    assert index(path).has_icc_profile
    with pytest.raises(Refusal, match="unusable ICC profile"):
        read(path, [(448, 0)], apply_icc=True)
