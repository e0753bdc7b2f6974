"""The peak memory of one decoding process on a large file of each risky kind. `pytest -m slow -s` prints it."""

import subprocess
import sys
from itertools import repeat

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile

from cdnet.slides.tiff import ceil_div
from tests.slides.drawing import texture
from tests.slides.writers import write_dicom, write_picture

pytestmark = pytest.mark.slow

_TILE_AND_READ = """
import re, sys, time
import numpy as np
from cdnet.slides.detection import Rules, index_slide
from cdnet.slides.jobs import IndexJob
from cdnet.slides.slide import Slide
from cdnet.slides.tiles import TILE_SHAPE, TileReader

start = time.process_time()
found = index_slide(IndexJob(sys.argv[1], 0.25), "auto", 1, Rules(0.15, 0.02, True))
assert found.status == "ok", found.reason
tiled = time.process_time()
with Slide(sys.argv[1], lazy=True) as slide:
    tiles = TileReader(slide, found.size)
    for column, row in np.ndindex(4, 4):
        tiles.read(column * found.size, row * found.size, np.empty(TILE_SHAPE, np.uint8))
    read = time.process_time()
    TileReader(slide, 16_000, "openslide").read(0, 0, np.empty(TILE_SHAPE, np.uint8))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(round(peak / 1e6), round(tiled - start, 1), round((read - tiled) / 16, 2))
"""


def tissue(width, height):
    return np.tile(texture(512, 512), (ceil_div(height, 512), ceil_div(width, 512), 1))[:height, :width]


def strips(path, side, rows, compression):
    band = tissue(side, rows).tobytes()
    data = repeat(imagecodecs.zstd_encode(band, 1) if compression else band, side // rows)
    options = {"rowsperstrip": rows, "compression": compression, "bigtiff": True, "photometric": "rgb"}
    tifffile.imwrite(path, data, shape=(side, side, 3), dtype="u1", **options)


def one_raw_strip(path, side):
    pixels = tifffile.memmap(path, shape=(side, side, 3), dtype="u1", photometric="rgb", rowsperstrip=side)
    pixels.reshape(-1, 500, side, 3)[:] = tissue(side, 500)


def ome_pyramid(path, side):
    tile = imagecodecs.jpeg8_encode(texture(256, 256), 50)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for factor in (1, 4, 16, 64):
            width = side // factor
            options = {"subfiletype": 1} if factor > 1 else {"subifds": 3}
            tiles = repeat(tile, ceil_div(width, 256) ** 2)
            tiff.write(tiles, shape=(width, width, 3), dtype="u1", tile=(256, 256), compression="jpeg", **options)


def czi_mosaic(path, side):
    czi = pytest.importorskip("pylibCZIrw.czi")
    subblock = np.ascontiguousarray(tissue(2000, 2000)[..., ::-1])
    with czi.create_czi(str(path), compression_options="zstd0:") as file:
        for x, y in np.ndindex(side // 2000, side // 2000):
            file.write(subblock, location=(2000 * x, 2000 * y))
        file.write_metadata()


def dicom_level(path, side):
    tags = pydicom.dcmread(write_dicom(path.parent / "small", texture(256, 256)))
    tags.TotalPixelMatrixRows = tags.TotalPixelMatrixColumns = side
    tags.NumberOfFrames = ceil_div(side, 128) ** 2
    frame = pydicom.encaps.get_frame(tags.PixelData, 0)
    tags.PixelData = pydicom.encaps.encapsulate([frame] * tags.NumberOfFrames, has_bot=False)
    tags.save_as(path)


LARGE = {
    "pyramid.ome.tif": (lambda path: ome_pyramid(path, 100_000), 400),
    "strips.tif": (lambda path: strips(path, 30_000, 16, "zstd"), 700),
    "one-raw-strip.tif": (lambda path: one_raw_strip(path, 30_000), 500),
    "one-strip.tif": (lambda path: strips(path, 12_800, 12_800, "zstd"), 1200),
    "picture.png": (lambda path: write_picture(path, tissue(11_000, 11_000), compress_level=1), 800),
    "mosaic.czi": (lambda path: czi_mosaic(path, 20_000), 800),
    "level.dcm": (lambda path: dicom_level(path, 30_000), 400),
}
"""How to write each file, and the most megabytes that it may take."""


@pytest.mark.parametrize("name", LARGE)
def test_memory_stays_within_the_limit(tmp_path, name):
    write, limit = LARGE[name]
    write(path := tmp_path / name)
    done = subprocess.run([sys.executable, "-c", _TILE_AND_READ, path], capture_output=True, text=True)
    path.unlink()
    assert done.returncode == 0, done.stderr
    peak, tiling, reading = done.stdout.split()
    print(f"\n{name}: {peak} MB; {tiling} CPU s to find the tissue, {reading} CPU s a tile")
    assert int(peak) < limit
