"""The GPU paths, on fake libraries and the CPU device. The last tests need the real libraries or a real GPU."""

import ctypes
import shutil
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from skimage import morphology

from cdnet import compute
from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.slides import prefetch, tiling
from cdnet.slides.gpu import decoding, masks, plans
from cdnet.slides.gpu.decoder_stream import DecoderStream
from cdnet.slides.gpu.libraries import Libraries, call, create, load_libraries
from cdnet.slides.gpu.masks import GpuMasks, gpu_backend
from cdnet.slides.gpu.plans import plan_chunk
from cdnet.slides.gpu.streams import CudaStream
from cdnet.slides.jobs import IndexJob, LevelRule, ReadJob, SlideEnd, TileSource
from cdnet.slides.stream import TileStreamer, stream_tiles
from cdnet.slides.tiles import current_reader
from cdnet.slides.tissue import ArrayBackend, cpu_backend, find_tissue
from tests.slides.drawing import GLASS, damage, error, glass, grid, index, paint, read, stream, texture, write_slide
from tests.slides.fake_libraries import FakeNvJpeg2k, FakeNvTiff

PICTURE = texture(2688, 1900)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    codecs = ("jpeg", "jpeg-rgb", "33005", "33003", "33003-422", "deflate")
    found = {codec: write_slide(folder / f"{codec}.svs", PICTURE, codec=codec) for codec in codecs}
    return found | {
        "240": write_slide(folder / "240.svs", PICTURE, codec="33005", tile=240),
        "pyramid": write_slide(folder / "pyramid.svs", PICTURE, levels=(1, 2)),
    }


def assert_decoder_matches_cpu(path, xy, size, method):
    libraries = Libraries(FakeNvTiff(), FakeNvJpeg2k())
    decoder = DecoderStream(libraries, CudaStream(torch.device("cpu")))
    tiles = decoder.decode(plan_chunk(TileSource(path, size), np.array(xy), method)).numpy()
    decoder.close()
    assert max(map(error, tiles, read(path, xy, mpp=448 / size))) < 1
    assert not libraries.nvtiff.live and not libraries.nvjpeg2k.live


@pytest.mark.parametrize(
    ("name", "size", "method"),
    [
        ("jpeg", 896, "nvtiff"),
        ("jpeg", 1211, "nvtiff"),
        ("jpeg", 1773, "nvtiff"),
        ("pyramid", 1792, "nvtiff"),
        ("33005", 1792, "joined-reduced"),
        ("33003", 1772, "joined"),
        ("33003-422", 1772, "joined-reduced"),
        ("33003-422", 1772, "nvtiff"),
        ("jpeg-rgb", 1773, "nvtiff"),
    ],
)
def test_a_decoder_stream_gives_the_tiles_of_the_cpu(files, name, size, method, monkeypatch):
    monkeypatch.setattr(plans, "_JOINED_TILES", 50)
    assert_decoder_matches_cpu(files[name], [(0, 0), (777, 51)], size, method)


@pytest.mark.parametrize(("name", "method"), [("pyramid", "nvtiff"), ("33005", "joined-reduced")])
@pytest.mark.parametrize(("size", "px", "step"), [(832, 728, 1), (1792, 224, 8)])
def test_a_decoder_stream_gives_any_grid(files, name, method, size, px, step):
    source = TileSource(files[name], size, px, LevelRule(step, step))
    decoder = DecoderStream(Libraries(FakeNvTiff(), FakeNvJpeg2k()), CudaStream(torch.device("cpu")))
    [tile] = decoder.decode(plan_chunk(source, np.array([(192, 51)]), method)).numpy()
    decoder.close()
    current_reader(source).read(192, 51, expected := np.empty((px, px, 3), np.uint8))
    assert error(tile, expected) < 1.5


def test_a_decoder_stream_reads_real_subsampled_jpeg2000(shared):
    assert_decoder_matches_cpu(str(shared / "data/slides/1065626.svs"), [(4001, 5800)], 1772, "joined-reduced")


@pytest.mark.parametrize("how", ["empty", "noise", "middle", "hole"])
@pytest.mark.parametrize(("codec", "method"), [("jpeg", "nvtiff"), ("33005", "nvtiff"), ("33005", "joined")])
def test_damage_and_edges_are_left_to_the_cpu(tmp_path, codec, method, how):
    path = damage(write_slide(tmp_path / "a.svs", PICTURE[:900, :2000], codec=codec), [(1, 1)], how)
    planned, reported = [], []
    for x in (0, 896, 1792):
        with compute.recording(lambda fact: None) as used:
            planned.append(plan_chunk(TileSource(path, 896), np.array([(x, 0)]), method) is not None)
        reported.append(bool(used.fallbacks))
    assert planned == [False, True, False]
    assert reported == [True, False, False]


@pytest.fixture
def one_stream(monkeypatch):
    """Gives the CPU device one decoder stream, which calls these libraries."""

    def install(nvtiff, nvjpeg2k):
        monkeypatch.setattr(prefetch, "load_libraries", lambda: Libraries(nvtiff, nvjpeg2k))
        monkeypatch.setattr(prefetch, "_count_gpu_streams", lambda device, workers: 1)
        monkeypatch.setattr(prefetch, "CHUNK_TILES", 2)
        monkeypatch.setattr(decoding, "FEWEST_TILES", 1)

    return install


@pytest.fixture
def through_gpu(one_stream):
    """Streams slides through the given libraries, checks their tiles, and returns each slide's readers."""

    def run(paths, nvtiff, nvjpeg2k, **settings):
        one_stream(nvtiff, nvjpeg2k)
        tiles, ends = stream([ReadJob(path, grid(3, 2), 896) for path in paths], **settings)
        assert all((end.damaged, end.error) == (0, None) for end in ends)
        for kept in tiles:
            assert max(error(kept[row], PICTURE[y : y + 896, x : x + 896]) for row, (x, y) in enumerate(grid(3, 2))) < 2
        return [end.reader for end in ends]

    return run


def test_jpeg_goes_to_the_gpu_and_jpeg2000_to_both(files, through_gpu):
    nvtiff, nvjpeg2k = FakeNvTiff(), FakeNvJpeg2k()
    assert through_gpu([files["jpeg"], files["pyramid"]], nvtiff, nvjpeg2k) == ["nvtiff", "nvtiff"]
    assert through_gpu([files["33005"]], nvtiff, nvjpeg2k) == ["jpeg2000+nvjpeg2000"]
    assert through_gpu([files["240"]], nvtiff, nvjpeg2k) == ["jpeg2000+nvtiff"]
    assert not nvtiff.live and not nvjpeg2k.live


@pytest.mark.parametrize("fault", ["colour", "error"])
def test_a_decoder_that_fails_its_trial_falls_back(files, through_gpu, fault):
    with pytest.warns(UserWarning, match="slower method, after joined-reduced"):
        assert through_gpu([files["33005"]], FakeNvTiff(), FakeNvJpeg2k(fault)) == ["jpeg2000+nvtiff"]
    cause = {"colour": "differ from OpenSlide", "error": "nvtiffDecode returned status 6"}[fault]
    with pytest.warns(UserWarning, match=cause):
        assert through_gpu([files["jpeg"]], FakeNvTiff(fault), FakeNvJpeg2k()) == ["jpeg"]


@pytest.mark.parametrize("fault", ["error", "hang"])
def test_the_cpu_finishes_a_slide_on_which_the_gpu_fails(files, through_gpu, fault):
    nvtiff = FakeNvTiff(fault, good_calls=2)
    with pytest.warns(UserWarning, match={"error": "status 6", "hang": "hung"}[fault]):
        assert through_gpu([files["jpeg"]], nvtiff, FakeNvJpeg2k(), timeout_seconds=5) == ["jpeg+nvtiff"]
    nvtiff.released.set()


def test_a_bug_in_gpu_decoding_stops_the_run(files, through_gpu, monkeypatch):
    monkeypatch.setattr(DecoderStream, "_finish", None)
    with pytest.raises(TypeError, match="not callable"):
        through_gpu([files["jpeg"]], FakeNvTiff(), FakeNvJpeg2k())


def test_a_format_that_the_gpu_does_not_decode_is_reported(files, through_gpu):
    with pytest.warns(UserWarning, match="only JPEG and JPEG 2000"):
        assert through_gpu([files["deflate"]], FakeNvTiff(), FakeNvJpeg2k())[0] in ("cucim", "openslide")


def test_missing_decoders_are_reported(monkeypatch):
    monkeypatch.setattr(prefetch, "load_libraries", lambda: None)
    with pytest.warns(UserWarning, match="cuda13 extra"):
        assert prefetch._count_gpu_streams("cuda:0", 8) == 0


def test_one_trial_serves_every_slide_of_an_encoding(files, one_stream, tmp_path, monkeypatch):
    trials = []
    monkeypatch.setattr(decoding, "same_picture", lambda *pictures: trials.append(1) or True)
    nvtiff = FakeNvTiff()
    one_stream(nvtiff, FakeNvJpeg2k())
    other = write_slide(tmp_path / "other.svs", texture(1000, 1200, seed=1))
    with closing(TileStreamer(ReadingSettings(workers=1), 4)) as streamer:
        for paths, expected in (([files["jpeg"], other], 1), ([other], 1), ([files["jpeg-rgb"], other], 2)):
            with compute.recording() as used:
                list(streamer.stream([ReadJob(path, grid(1, 1), 896) for path in paths]))
            assert (len(trials), used.decoders) == (expected, ["nvtiff"])
            assert not [handle for handle in nvtiff.live if isinstance(nvtiff.held[handle], str)]  # an open file


def test_a_real_slides_encoding_does_not_depend_on_its_tiles(shared, tmp_path):
    """Kakadu writes each tile's own length into a comment in its header."""
    path = shared / "data/slides/tcga-cr-7395-01a-01-ts1.svs"
    other = damage(str(shutil.copyfile(path, tmp_path / "other.svs")), [(row, 8) for row in range(14)], "empty")
    assert plans.encoding_of(TileSource(str(path), 1792)) == plans.encoding_of(TileSource(other, 1792)) is not None


def test_masks_made_beside_the_workers_give_the_same_index(files, monkeypatch):
    monkeypatch.setattr(tiling, "gpu_backend", cpu_backend)
    jobs = [IndexJob(files["jpeg"]), IndexJob("absent.svs")]
    found = dict(tiling.index_slides(jobs, TilingSettings(), ReadingSettings(workers=1)))
    assert found[0].preview == index(files["jpeg"]).preview and len(found[0].xy) == 6 and found[1].status == "failed"


OVERVIEW = paint(paint(glass(90), 10, 10, 40, 40), 30, 0, 9, 90, (30, 60, 160)), GLASS, 14, True


@pytest.mark.parametrize("closing", [morphology.dilation, None])
def test_a_wrong_or_failing_mask_falls_back(closing):
    faulty = SimpleNamespace(closing=closing, remove_small_objects=morphology.remove_small_objects)
    gpu = GpuMasks(ArrayBackend(np, faulty))
    with pytest.warns(UserWarning, match="The CPU finds the tissue"):
        assert np.array_equal(gpu.find(*OVERVIEW), find_tissue(*OVERVIEW, cpu_backend()))
    assert not gpu.usable


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_missing_cupy_is_reported_if_there_is_a_gpu(monkeypatch, has_gpu):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(masks, "was_given_gpus", lambda: has_gpu)
    with compute.recording(lambda fact: None) as used:
        assert gpu_backend() is None
    assert ["Install the cuda13 extra" in text for text in used.fallbacks] == [True] * has_gpu


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["joined-reduced", "joined"])
def test_nvjpeg2000_parses_joined_codestreams(files, method):
    if (libraries := load_libraries()) is None:
        pytest.skip("needs the cuda13 extra, but no GPU")
    library, joined = libraries.nvjpeg2k, plan_chunk(TileSource(files["33005"], 1792), grid(1, 1), method).joined
    handle, parsed = create(library, "nvjpeg2kCreateSimple"), create(library, "nvjpeg2kStreamCreate")
    [(data, count)], facts = joined.codestreams, (ctypes.c_uint32 * 7)()
    call(library, "nvjpeg2kStreamParse", handle, data, ctypes.c_size_t(len(data)), 0, 0, parsed)
    call(library, "nvjpeg2kStreamGetImageInfo", parsed, facts)
    assert list(facts)[2:] == [*joined.tile_size, 1, count, 3]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", ["jpeg", "jpeg-rgb", "33005", "33003", "33003-422", "240"])
def test_a_real_gpu_gives_the_tiles_of_the_cpu(files, name):
    xy = np.random.default_rng(0).integers(0, (900, 100), (40, 2))
    expected = read(files[name], xy, mpp=448 / 1772)
    for item in stream_tiles([ReadJob(files[name], xy, 1772)], ReadingSettings(), 8, "cuda"):
        if isinstance(item, SlideEnd):
            assert item.error is None and ("nv" in item.reader) == (load_libraries() is not None)
        else:
            assert item.pixels.is_cuda
            assert max(map(error, item.pixels.permute(0, 2, 3, 1).cpu().numpy(), expected[item.rows])) < 2


@pytest.mark.gpu
@needs_gpu
def test_cucim_gives_the_masks_of_scikit_image():
    if (backend := gpu_backend()) is None:
        pytest.skip("needs cuCIM and CuPy")
    assert np.array_equal(find_tissue(*OVERVIEW, backend), find_tissue(*OVERVIEW, cpu_backend()))
