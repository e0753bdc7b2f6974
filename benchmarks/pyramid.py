"""Copies Aperio files of one level, adding the 4× and 16× smaller levels that a scanner writes.

    python benchmarks/pyramid.py OUT SLIDE...

Other tools need them to find tissue and to read at 5×. The first level's stored tiles are copied as they are, and the
new levels have the same compression.
"""

import argparse
from pathlib import Path

import numpy as np
import openslide
import tifffile
from PIL import Image

JPEG_QUALITY, JPEG2000_DECIBELS = 25, 30
"""As in real scans, a stored tile of a smaller level then has up to a quarter more bytes than one of the first."""
BAND_ROWS = 1024


def quarter(source: Path) -> np.ndarray:
    with openslide.OpenSlide(source) as slide:
        width, height = slide.dimensions
        tops = range(0, height, BAND_ROWS)
        bands = (slide.read_region((0, top), 0, (width, min(BAND_ROWS, height - top))) for top in tops)
        return np.concatenate([np.asarray(band.convert("RGB").reduce(4)) for band in bands])


def add_levels(source: Path, target: Path) -> None:
    with tifffile.TiffFile(source) as old, tifffile.TiffWriter(target) as new:
        page = old.pages.first
        if page.compression == tifffile.COMPRESSION.JPEG and page.photometric == tifffile.PHOTOMETRIC.RGB:
            coding = {"level": JPEG_QUALITY, "outcolorspace": "rgb"}
        elif page.compression == tifffile.COMPRESSION.APERIO_JP2000_RGB:
            coding = {"level": JPEG2000_DECIBELS, "reversible": False}
        else:
            raise SystemExit(f"{source} is neither RGB JPEG nor RGB JPEG 2000.")
        layout = {"tile": page.tile, "compression": page.compression, "compressionargs": coding, "photometric": "rgb"}
        layout |= {"description": page.description, "metadata": None}
        stored = (data for data, _ in old.filehandle.read_segments(page.dataoffsets, page.databytecounts, sort=False))
        new.write(stored, shape=page.shape, dtype=page.dtype, jpegtables=page.jpegtables, **layout)
        small = quarter(source)
        new.write(small, **layout)
        new.write(np.asarray(Image.fromarray(small).reduce(4)), **layout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("slides", type=Path, nargs="+")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    for slide in args.slides:
        add_levels(slide, args.out / slide.name)


if __name__ == "__main__":
    main()
