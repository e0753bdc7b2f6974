"""The bytes that we parse ourselves, damaged: a slide is refused, or gives the pixels that OpenSlide gives."""

import io
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from cdnet.errors import Refusal
from cdnet.slide_io import ranged
from cdnet.slides.directories import Tag, directories
from cdnet.slides.gpu.plans import plan_chunk
from cdnet.slides.jobs import TileSource
from cdnet.slides.readers.base import Damaged, same_picture
from cdnet.slides.readers.codestream import Codestream, Irregular, join
from cdnet.slides.readers.reduced import ReducedReader
from cdnet.slides.slide import Slide
from cdnet.slides.tiff import stored_levels
from cdnet.slides.tiles import TILE_SHAPE, TileReader, current_reader
from tests.slides.drawing import index, texture, write_slide
from tests.slides.writers import planes, write_tiff

KINDS = {"jpeg": {}, "jpeg-rgb": {"aperio": False}, "33005": {}, "33003": {}}
EDGE_VALUES = st.sampled_from([0, 1, 2, 3, 6, 7, 16, 17, 255, 256, 257, 322, 4096, 33003, 65535, 2**31 - 1, 2**32 - 1])


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder, picture = tmp_path_factory.mktemp("intact"), texture(400, 300)
    paths = [write_slide(folder / c, picture, 0.25, 40, c, (1, 4), 128, **more) for c, more in KINDS.items()]
    return {codec: Path(path).read_bytes() for codec, path in zip(KINDS, paths, strict=True)}


@pytest.fixture(scope="module")
def layouts(path):
    picture = texture(100, 70)
    kinds = [
        (picture, {"compression": "lzw", "rowsperstrip": 16, "predictor": True}),
        (picture.astype(np.uint16) * 257, {"rowsperstrip": 16}),
        (planes(picture), {"planarconfig": "separate", "compression": "zstd", "tile": (32, 32)}),
        (picture, {"compression": "jpeg", "tile": (32, 32), "ome": True, "metadata": {}}),
        (picture[..., 0], {"photometric": "palette", "colormap": np.full((3, 256), 60_000, np.uint16)}),
    ]
    return [Path(write_tiff(path, pixels, **options)).read_bytes() for pixels, options in kinds]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("corrupted") / "a.svs"


class FetchedObject(io.BytesIO):
    """A bucket's object, all of which has been fetched."""

    def fetch(self, spans=()):
        list(spans)


def changed(data, at, value, length):
    return data[:at] + (value % 256**length).to_bytes(length, "little") + data[at + length :]


def tile(path, choice):
    with suppress(Refusal, Damaged), Slide(str(path), lazy=choice == "auto") as slide:
        TileReader(slide, 1792, choice).read(0, 0, pixels := np.empty(TILE_SHAPE, np.uint8))
        return pixels[:150, :200]
    return None


def planned(path):
    """What would be sent to a GPU."""
    current_reader.cache_clear()
    with suppress(Refusal):
        if isinstance(current_reader(TileSource(str(path), 1792)).reader, ReducedReader):
            return [plan_chunk(TileSource(str(path), 256), np.zeros((1, 2), int), how) for how in ("joined", "nvtiff")]
    return []


@given(st.booleans(), st.sampled_from("<>"), st.integers(1, 99), st.integers(1, 99), st.sampled_from([16, 48]))
def test_directories_are_read_as_tifffile_reads_them(path, big, order, width, height, side):
    with tifffile.TiffWriter(path, bigtiff=big, byteorder=order) as tiff:
        for factor in (2, 1):
            picture = texture(width * factor, height * factor)
            tiff.write(picture, tile=(side, 16), subfiletype=2 - factor, photometric="rgb", compression="zlib")
        tiff.write(picture, subfiletype=1, photometric="rgb")
    with tifffile.TiffFile(path) as tiff:
        expected = [(p.offset, p.shape, p.tile, p.dataoffsets, p.databytecounts, True) for p in tiff.pages[:2]]
    assert expected == [
        (
            level.directory_offset,
            (level.height, level.width, 3),
            (level.tile_height, level.tile_width),
            tuple(level.offsets.flat),
            tuple(level.lengths.flat),
            level.is_rgb8,
        )
        for level in stored_levels(str(path))
    ]


@settings(max_examples=150)
@given(
    st.sampled_from(list(KINDS)), st.integers(0, 1), st.sampled_from(Tag), st.sampled_from([0, 2, 4, 8]), EDGE_VALUES
)
def test_a_damaged_directory_never_gives_other_pixels_than_openslides(intact, path, codec, level, tag, part, value):
    directory = directories(io.BytesIO(intact[codec]))[level]
    entry = directory.offset + 2 + 12 * [*directory.fields, tag].index(tag)  # or the link to the next directory
    path.write_bytes(intact[codec])
    before = tile(path, "auto")
    path.write_bytes(data := changed(intact[codec], entry + part, value, 2 if part < 4 else 4))
    if (ours := tile(path, "auto")) is not None and not np.array_equal(ours, before):
        assert same_picture(ours, tile(path, "openslide"))
    assert index(path).status in ("ok", "empty", "failed")
    assert len(ranged._levels(FetchedObject(data))) <= 2
    planned(path)


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.data(), st.sampled_from([0, 2, 4, 8]), EDGE_VALUES)
def test_a_damaged_tiff_of_another_layout_is_read_or_refused(layouts, path, data, part, value):
    whole = data.draw(st.sampled_from(layouts))
    directory = directories(io.BytesIO(whole))[0]
    entry = directory.offset + 2 + 12 * data.draw(st.integers(0, len(directory.fields)))
    path.write_bytes(changed(whole, entry + part, value, 2 if part < 4 else 4))
    assert index(path).status in ("ok", "empty", "failed")


def test_a_loop_of_directories_is_refused(intact, path):
    first, last = directories(io.BytesIO(intact["jpeg"]))
    path.write_bytes(data := changed(intact["jpeg"], last.offset + 2 + 12 * len(last.fields), first.offset, 4))
    with pytest.raises(Refusal, match="unreadable"):
        Slide(str(path), lazy=True)
    assert ranged._levels(FetchedObject(data)) == []


@pytest.mark.parametrize("side", [64, 144, 50_000])
@pytest.mark.parametrize(("codec", "marker", "form"), [("33005", b"\xff\x51", ">2I"), ("jpeg", b"\xff\xc0", ">2H")])
def test_a_tile_that_declares_another_size_is_damage(intact, path, codec, marker, form, side):
    path.write_bytes(data := intact[codec])
    assert all(planned(path)[1:])
    at = data.index(marker, stored_levels(str(path))[0].offsets[0, 0]) + (5 if codec == "jpeg" else 6)
    path.write_bytes(data[:at] + struct.pack(form, side, side) + data[at + struct.calcsize(form) :])
    assert tile(path, "auto") is None
    assert planned(path) == [None, None]


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 170), st.integers(0, 255)), max_size=3), st.integers(0, 4), st.integers(0, 9))
def test_a_damaged_codestream_is_rewritten_or_rejected(intact, edits, halvings, cut):
    first = directories(io.BytesIO(intact["33005"]))[0]
    start, length = first.numbers(Tag.TILE_OFFSETS)[0], first.numbers(Tag.TILE_LENGTHS)[0]
    data = intact["33005"][start : start + length]
    for at, value in edits:
        data = changed(data, at, value, 1)
    with suppress(Damaged, Irregular):
        stream = Codestream.parse(data if cut else data[:60] + data[-2:]).reduced(halvings)
        assert Codestream.parse(stream.to_bytes()) == stream
        assert join([stream, stream]).count(stream.packets) == 2
