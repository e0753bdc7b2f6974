import io
from collections import Counter
from dataclasses import replace
from itertools import product

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cdnet.errors import Refusal
from cdnet.slides import direct
from cdnet.slides.readers.codestream import Codestream, Irregular, join
from cdnet.slides.readers.jpeg2000 import Jpeg2000
from cdnet.slides.readers.reduced import ReducedReader
from cdnet.slides.readers.shared_cache import SHARED_CACHE_BYTES, SharedTileCache
from cdnet.slides.slide import Box, Slide
from cdnet.slides.tiff import stored_levels
from cdnet.slides.tiles import TILE_SHAPE, TileReader
from tests.slides.drawing import CODECS, PURPLE, error, grid, paint, read, reference, texture, write_slide

PICTURE = paint(texture(1900, 1850), 300, 500, 700, 400, PURPLE)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codecs")
    return {codec: write_slide(folder / f"{codec}.svs", PICTURE, 0.25, codec=codec, tile=240) for codec in CODECS}


@pytest.mark.parametrize("choice", ["auto", "cucim", "openslide"])
@pytest.mark.parametrize("codec", CODECS)
def test_every_reader_gives_the_picture_from_every_codec(files, codec, choice):
    if choice == "cucim":
        pytest.importorskip("cucim")
    tiles, tile = TileReader(Slide(files[codec]), 1792, choice), np.empty(TILE_SHAPE, np.uint8)
    tiles.read(51, 20, tile)
    expected = cv2.resize(PICTURE[20:1812, 51:1843], (896, 896), interpolation=cv2.INTER_AREA)
    assert np.abs(tile.mean((0, 1)) - expected.mean((0, 1))).max() < 1 and error(tile, expected) < 1.6
    if choice != "auto":
        assert tiles.reader.name == choice
    elif codec != "deflate":
        assert (tiles.reader.name, tiles.reader.reduction) == ("jpeg" if "jpeg" in codec else "jpeg2000", 2)


@pytest.mark.parametrize("px", [224, 448])
@pytest.mark.parametrize("codec", CODECS)
def test_a_coarser_read_shows_the_same_square(files, codec, px):
    TileReader(Slide(files[codec]), 1792, px=px).read(51, 20, tile := np.empty((px, px, 3), np.uint8))

    def expected(x):
        return cv2.resize(PICTURE[20:1812, x : x + 1792], (px, px), interpolation=cv2.INTER_AREA)

    assert error(tile, expected(51)) < min(3.5, error(tile, expected(48)), error(tile, expected(54)))


def test_a_decoder_with_wrong_colours_falls_back(files, monkeypatch):
    decode = Jpeg2000.decode
    monkeypatch.setattr(Jpeg2000, "decode", lambda self, data: decode(self, data)[..., ::-1])
    with pytest.warns(UserWarning, match="OpenSlide reads some slides.*pixels differ"):
        assert error(read(files["33005"], [(0, 0)])[0], reference(files["33005"], 0, 0, 1792)) < 2


@pytest.mark.parametrize(("codec", "photometric"), [("jpeg", 2), ("jpeg-rgb", 6)])
def test_jpeg_markers_that_contradict_the_tiff_change_no_colour(tmp_path, codec, photometric):
    path = write_slide(tmp_path / "a.svs", PICTURE[:896, :896], power=20, codec=codec)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(photometric)
    tiles, tile = TileReader(Slide(path, lazy=True), 896), np.empty(TILE_SHAPE, np.uint8)
    tiles.read(0, 0, tile)
    assert error(tile, reference(path, 0, 0, 896)) < 1


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("pyramid") / "a.svs", texture(515, 303), levels=(1, 4, 7))


def facts(slide):
    numbers = {name: float(value) for name, value in slide.properties.items() if "mpp" in name or "power" in name}
    return numbers, slide.bounds, [(level.width, level.height, level.downsample) for level in slide.levels]


_FIELDS = [
    "MPP = 0.2528",
    " MPP=0.5 ",
    "MPP = 0,25",
    "MPP",
    "mpp = 1.0",
    "AppMag = 40",
    "AppMag = 2.5",
    "a = MPP = 1.0",
]


@given(st.lists(st.sampled_from(_FIELDS), max_size=4), st.sampled_from(["", "|AppMag = 20"]))
def test_a_header_read_without_openslide_is_openslides(pyramid, fields, more):
    tifffile.tiffcomment(pyramid, "|".join(["Aperio Image Library v12\r\n515x303", *fields]) + more)
    assert facts(Slide(pyramid, lazy=True)) == facts(Slide(pyramid))


def test_real_headers_need_no_openslide(shared):
    for name in ("CMU-1-Small-Region", "1065626", "breast-lobular-40x"):
        lazy = Slide(path := str(shared / f"data/slides/{name}.svs"), lazy=True)
        assert facts(lazy) == facts(Slide(path)) and "handle" not in vars(lazy.source)


@pytest.fixture(scope="module")
def whole(files):
    slide = Slide(files["jpeg"])
    reader = ReducedReader(slide, slide.levels[0], 2)
    return reader, np.pad(reader.read(Box(0, 0, 950, 925)), ((400, 800), (400, 800), (0, 0)), constant_values=255)


@given(st.builds(Box, st.integers(-400, 1200), st.integers(-400, 1200), st.integers(1, 400), st.integers(1, 400)))
def test_any_box_is_a_crop_of_the_whole(whole, box):
    reader, padded = whole
    assert np.array_equal(reader.read(box), padded[400 + box.y :, 400 + box.x :][: box.height, : box.width])


def test_each_stored_tile_is_decoded_once(tmp_path, monkeypatch):
    path, decoded = write_slide(tmp_path / "a.svs", texture(2700, 2700), 0.499, tile=240), Counter()
    decode = ReducedReader._decode
    monkeypatch.setattr(ReducedReader, "_decode", lambda self, *at: decoded.update([at]) or decode(self, *at))
    monkeypatch.setattr(direct, "usable_cores", lambda: 3)
    expected = read(path, grid(3, 3, 898))
    assert len(decoded) == decoded.total() == 12 * 12

    decoded.clear()
    assert np.array_equal(read(path, grid(5, 5, 449))[12], expected[4])
    assert len(decoded) == decoded.total() == 12 * 12

    decoded.clear()
    memory, workers = np.zeros(SHARED_CACHE_BYTES, np.uint8), [TileReader(Slide(path), 898) for _ in range(4)]
    for at, corner in enumerate(grid(3, 3, 898).tolist()):
        workers[at % 4].expect(np.array([corner]), SharedTileCache(memory, 0))
        workers[at % 4].read(*corner, tile := np.empty(TILE_SHAPE, np.uint8))
        assert np.array_equal(tile, expected[at])
    assert len(decoded) == decoded.total() == 12 * 12


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), st.sampled_from(["put", "use", "tear"])), max_size=30))
def test_the_shared_cache_gives_the_right_pixels_or_none(steps):
    """Two slides with stored tiles of different sizes share too little memory, and writers die halfway."""
    memory, shapes = np.zeros(65536 + 1000, np.uint8), [(8, 8, 3), (10, 10, 3)]
    pixels = [np.random.default_rng(slide).integers(256, size=(4, *shapes[slide]), dtype=np.uint8) for slide in (0, 1)]
    views = [SharedTileCache(memory, slide) for slide in (0, 1)]
    for slide, column, step in steps:
        if step == "put":
            views[slide].put(0, column, pixels[slide][column])
            assert views[slide].get(0, column, shapes[slide]) is not None
        elif step == "use":
            views[slide].use(0, column, 40)
        else:
            memory[65536 + 200 * column :][:50] = slide
        for slide, column in product((0, 1), range(4)):
            found = views[slide].get(0, column, shapes[slide])
            assert found is None or np.array_equal(found, pixels[slide][column])


def encode(pixels, **options):
    Image.fromarray(pixels).save(out := io.BytesIO(), "JPEG2000", no_jp2=True, num_resolutions=5, **options)
    return out.getvalue()


@given(
    st.sampled_from(["LRCP", "RLCP", "RPCL", "PCRL", "CPRL"]),
    st.sampled_from([[8], [40, 8]]),
    st.booleans(),
    st.sampled_from([{}, {"precinct_size": (32, 32)}, {"tile_size": (48, 48)}, {"plt": True}, {"mct": 1}]),
    st.integers(0, 3),
)
def test_any_jpeg2000_layout_is_reduced_as_openjpeg_would(files, order, layers, irreversible, extra, halvings):
    data = encode(
        PICTURE[450:546, 250:346], progression=order, quality_layers=layers, irreversible=irreversible, **extra
    )
    expected = Image.open(io.BytesIO(data))
    expected.reduce = halvings
    expected.load()
    stored = replace(stored_levels(files["33005"])[0], tile_width=96, tile_height=96)
    ours = Jpeg2000(stored, 1 << halvings, [b"", data]).decode(data)
    assert np.abs(ours.astype(int) - np.asarray(expected)).max() <= 1


@given(st.lists(st.integers(0, 1500), min_size=1, max_size=5), st.sampled_from([32, 64, 256]), st.integers(0, 2))
def test_joined_codestreams_decode_as_their_parts(corners, side, halvings):
    parts = [encode(PICTURE[at : at + side, at : at + side], irreversible=True, quality_layers=[9]) for at in corners]
    streams = [Codestream.parse(part).reduced(halvings) for part in parts]
    expected = np.concatenate([imagecodecs.jpeg2k_decode(stream.to_bytes()) for stream in streams])
    assert np.array_equal(imagecodecs.jpeg2k_decode(join(streams)), expected)


def test_unlike_or_misaligned_codestreams_are_not_joined():
    square, lossy = (Codestream.parse(encode(PICTURE[:64, :64], irreversible=lossy)) for lossy in (False, True))
    for streams in ([square, lossy], [Codestream.parse(encode(PICTURE[:240, :240]))] * 2):
        with pytest.raises(Irregular):
            join(streams)


def test_batches_come_in_order_and_can_be_kept(files):
    xy = [(100, 50), (0, 0), (100, 50), (-20, 900), (8, 4)]
    batches = list(direct.read_tiles(files["jpeg"], xy, batch_size=2))
    assert [(tuple(batch.shape), str(batch.dtype)) for batch in batches] == [
        ((count, 3, 896, 896), "torch.uint8") for count in (2, 2, 1)
    ]
    for tile, corner in zip((tile for batch in batches for tile in batch), xy, strict=True):
        assert error(tile.permute(1, 2, 0).numpy(), reference(files["jpeg"], *corner, 1792)) < 1
    assert list(direct.read_tiles(files["jpeg"], [])) == []


@pytest.mark.parametrize(
    ("xy", "options", "cause"),
    [
        ([0, 0], {}, r"shape \(N, 2\)"),
        ([(0.5, 0)], {}, "whole numbers"),
        ([(1e30, 0)], {}, "whole numbers"),
        (np.zeros((1_000_001, 2), int), {}, "above the limit of 1,000,000"),
        ([(0, 0), (1900, 0)], {}, r"\(1900, 0\) lies off the slide"),
        ([(0, 0)], {"batch_size": 0}, "batch_size"),
        ([(0, 0)], {"mpp": 20}, "implausible"),
    ],
)
def test_bad_arguments_are_refused(files, xy, options, cause):
    with pytest.raises(Refusal, match=cause):
        read(files["jpeg"], xy, **options)


def test_a_view_of_a_batch_is_never_overwritten_by_later_batches(shared):
    path, xy = shared / "data/slides/ectopic-pancreas-20x.svs", [(x * 300, 3000) for x in range(24)]
    copies = [batch[0, :, :8].clone() for batch in direct.read_tiles(path, xy, batch_size=1)]
    views = [
        batch[0, :, :8].numpy() for at, batch in enumerate(direct.read_tiles(path, xy, batch_size=1)) if at % 3 == 0
    ]
    assert np.array_equal(views, np.stack(copies[::3]))
