"""Slide files drawn for tests, and short ways to tile and read them."""

import cv2
import numpy as np
import openslide
import tifffile
from PIL import Image

from benchmarks.aperio import encode_422
from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.slides.detection import Rules, index_slide
from cdnet.slides.direct import read_tiles
from cdnet.slides.jobs import IndexJob, SlideEnd
from cdnet.slides.stream import stream_tiles

GLASS, PINK, PURPLE = (243, 242, 243), (222, 150, 190), (90, 55, 140)
CODECS = {
    "jpeg": {"compression": "jpeg", "compressionargs": {"level": 90}},
    "jpeg-rgb": {"compression": "jpeg", "compressionargs": {"level": 90, "outcolorspace": "rgb"}},
    "33005": {"compression": 33005, "compressionargs": {"level": 50, "codecformat": "j2k"}},
    "33003": {"compression": 33003, "compressionargs": {"level": 50, "codecformat": "j2k", "mct": False}},
    "33003-422": {"compression": 33003, "compressionargs": {}},
    "deflate": {"compression": "zlib", "compressionargs": {"level": 1}},
}


def glass(width, height=None, colour=GLASS):
    return np.full((height or width, width, 3), colour, np.uint8)


def texture(width, height, colour=PINK, contrast=18, seed=0, in_focus=True):
    """Returns a picture of blobs of about the size of nuclei. A faint ripple makes it count as in focus at 20×."""
    noise = np.random.default_rng(seed).normal(0, contrast, (height // 12 + 2, width // 12 + 2, 1))
    coarse = np.clip(noise + colour, 0, 255).astype(np.uint8)
    blobs = cv2.resize(coarse, None, fx=12, fy=12, interpolation=cv2.INTER_CUBIC)[:height, :width]
    wave = np.round(in_focus * contrast / 6 * np.sin(np.arange(max(width, height)) * np.pi / 5)).astype(np.int16)
    ripple = wave[:height, None] + wave[:width]
    return cv2.add(blobs, cv2.merge([ripple] * blobs.shape[2]), dtype=cv2.CV_8U)


def paint(picture, x, y, width, height, colour=PINK, contrast=18):
    picture[y : y + height, x : x + width] = texture(width, height, colour, contrast, seed=x + y)
    return picture


def write_slide(path, picture, mpp=0.5, power=None, codec="jpeg", levels=(1,), tile=256, aperio=True):
    """Writes an Aperio file, or a generic TIFF whose resolution tags give the scale."""
    height, width = picture.shape[:2]
    fields = "".join(f"|{name} = {value}" for name, value in (("AppMag", power), ("MPP", mpp)) if value is not None)
    tags = {"description": f"Aperio Image Library v12\r\n{width}x{height} ({tile}x{tile}){fields}"}
    if not aperio:
        tags = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"}
    if codec == "33003":
        picture = cv2.cvtColor(picture, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    with tifffile.TiffWriter(path) as tiff:
        for factor in levels:
            whole = picture[: height - height % factor, : width - width % factor]
            level = cv2.resize(whole, (width // factor, height // factor), interpolation=cv2.INTER_AREA)
            reduced = int(factor > 1 and not aperio)
            options = CODECS[codec] | {"compressionargs": dict(CODECS[codec]["compressionargs"])}
            if codec == "33003-422":
                options |= {"shape": level.shape, "dtype": level.dtype}
                level = map(encode_422, stored_tiles(level, tile))
            tiff.write(
                level, tile=(tile, tile), photometric="rgb", metadata=None, subfiletype=reduced, **options, **tags
            )
    return str(path)


def stored_tiles(picture, side):
    """Yields the picture's squares, row by row. Those at the edges are padded to the full size."""
    height, width = picture.shape[:2]
    padded = np.pad(picture, ((0, -height % side), (0, -width % side), (0, 0)), mode="edge")
    for y in range(0, height, side):
        for x in range(0, width, side):
            yield padded[y : y + side, x : x + side]


def write_leica(path, picture, x, y, side):
    """Writes a scan at (x, y) of a canvas `side` px square. OpenSlide gives it bounds and transparent margins."""
    height, width = picture.shape[:2]
    description = f"""<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection name="c" sizeX="{500 * side}" sizeY="{500 * side}"><image name="i">
<pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
<view sizeX="{500 * width}" sizeY="{500 * height}" offsetX="{500 * x}" offsetY="{500 * y}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
</image></collection></scn>"""
    scale = {"resolution": (20000, 20000), "resolutionunit": "centimeter"}
    tifffile.imwrite(
        path, picture, tile=(256, 256), compression="jpeg", description=description, metadata=None, **scale
    )
    return str(path)


def damage(path, cells, how, page=0):
    """Corrupts the stored tiles at these (row, column) cells."""
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        level = tiff.pages[page]
        offsets, lengths = level.dataoffsets, list(level.databytecounts)
        for row, column in cells:
            number = row * -(-level.imagewidth // level.tilewidth) + column
            noise = np.random.default_rng(number).bytes(lengths[number])
            corrupted = {"empty": b"", "zeros": bytes(len(noise)), "hole": bytes(len(noise))}.get(how, noise)
            start = len(noise) // 2 if how in ("middle", "hole") else 0
            corrupted = corrupted[: len(noise) // 3] if start else corrupted
            tiff.filehandle.seek(offsets[number] + start)
            tiff.filehandle.write(corrupted)
            lengths[number] *= how != "empty"
        level.tags["TileByteCounts"].overwrite(lengths)
    return path


def index(path, mpp=None, regions=None, reader="auto", **settings):
    """Tiles a slide in this process, as a worker would."""
    tiling = TilingSettings(**settings)
    rules = Rules(tiling.min_tissue, tiling.max_ink, tiling.coloured_ink)
    return index_slide(IndexJob(str(path), mpp, regions and str(regions)), reader, 1, rules)


def cells(found):
    """Returns the (column, row) of each kept tile."""
    return {tuple(cell) for cell in ((found.xy - found.bounds[:2]) // max(1, found.size)).tolist()}


def grid(columns, rows, size=896):
    return np.array([(x * size, y * size) for y in range(rows) for x in range(columns)])


def read(path, xy, **options):
    return np.concatenate([batch.permute(0, 2, 3, 1).numpy() for batch in read_tiles(path, xy, **options)])


def stream(jobs, batch_size=4, **settings):
    """Returns each job's tiles by row, and each job's `SlideEnd`."""
    tiles, ends = [{} for _ in jobs], []
    for item in stream_tiles(jobs, ReadingSettings(**{"workers": 1} | settings), batch_size):
        assert item.job == len(ends)
        if isinstance(item, SlideEnd):
            ends.append(item)
        else:
            assert not tiles[item.job].keys() & set(item.rows.tolist())
            tiles[item.job] |= zip(item.rows.tolist(), item.pixels.permute(0, 2, 3, 1).numpy().copy(), strict=True)
    assert len(ends) == len(jobs)
    return tiles, ends


def reference(path, x, y, size):
    """Returns a tile as OpenSlide and Pillow read it."""
    with openslide.OpenSlide(path) as slide:
        region = slide.read_region((int(x), int(y)), 0, (size, size))
    on_white = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region).convert("RGB")
    return np.asarray(on_white.resize((896, 896), Image.Resampling.BICUBIC))


def error(ours, theirs):
    """Returns the mean difference, in grey levels."""
    return cv2.absdiff(np.ascontiguousarray(ours), np.ascontiguousarray(theirs)).mean()
