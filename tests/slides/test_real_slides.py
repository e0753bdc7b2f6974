import subprocess
import sys

import numpy as np
import pytest
import tifffile

from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.slides import overview
from cdnet.slides.discover import find_slides
from cdnet.slides.jobs import IndexJob, ReadJob
from cdnet.slides.tiling import index_slides
from tests.slides.drawing import cells, error, index, read, reference, stream

TILED = {"1065626": (891, 2, 8), "CMU-1-Small-Region": (898, 3, 6), "breast-lobular-40x": (1772, 20, 32)}
TILED |= {"ectopic-pancreas-20x": (852, 60, 80)}
"""Tile size, and the fewest and most tiles that the previews bear out."""
REFUSED = {
    "CMU-1-Small-Region.jpeg": "0.00499 µm",
    "camelyon_jpeg": "too coarse",
    "camelyon_jpeg2000": "too coarse",
    "dicom_wsi2dcm": "wrong colours",
    "tcga-cr-7395-01a-01-ts1": "no scale",
    "test3-DAPI-2-(387)": "not a bright-field slide",
}


@pytest.fixture(scope="module")
def paths(shared):
    return {slide.slide_id: slide.path for slide in find_slides([str(shared / "data/slides")])}


def test_each_is_tiled_or_refused_with_its_cause(paths):
    indexes = dict(index_slides([IndexJob(path) for path in paths.values()], TilingSettings(), ReadingSettings()))
    found = {name: indexes[number] for number, name in enumerate(paths)}
    for name, (size, fewest, most) in (TILED | {"dicom_ybr_full": TILED["CMU-1-Small-Region"]}).items():
        assert (found[name].status, found[name].size) == ("ok", size) and fewest <= len(found[name].xy) <= most, name
    for name, cause in REFUSED.items():
        assert found[name].status == "failed" and cause in found[name].reason, name


@pytest.mark.parametrize(
    ("name", "mpp"),
    [
        *((name, None) for name in TILED),
        ("1065626", 0.2528),
        ("CMU-1-Small-Region", 0.25),
        ("CMU-1-Small-Region.jpeg", 0.499),
        ("camelyon_jpeg", 0.5),
        ("camelyon_jpeg2000", 0.5),
        ("tcga-cr-7395-01a-01-ts1", 0.5),
    ],
)
def test_pixels_are_those_of_openslide_and_pillow(paths, name, mpp):
    found = index(paths[name], mpp, min_tissue=0.01)
    corner = found.xy[found.tissue.argmax()]
    ours, theirs = read(paths[name], [corner], mpp=mpp)[0], reference(paths[name], *corner, found.size)
    assert np.abs(ours.mean((0, 1)) - theirs.mean((0, 1))).max() < 0.6
    assert error(ours, theirs) < min(2.5, 0.6 * error(ours[1:], theirs[:-1]))


def test_a_stored_level_of_the_right_scale_is_read_as_it_is(paths):
    path = paths["tcga-cr-7395-01a-01-ts1"]
    assert error(read(path, [(1792, 1000)], mpp=0.25)[0], tifffile.imread(path, key=2)[500:1396, 896:1792]) == 0


@pytest.mark.parametrize("name", ["breast-lobular-40x", "ectopic-pancreas-20x", "1065626"])
def test_a_sample_of_level_0_finds_nearly_the_same_tiles(paths, name, monkeypatch):
    exact = cells(index(paths[name]))
    monkeypatch.setattr(overview, "best_level", lambda slide, step: slide.levels[0])
    monkeypatch.setattr(overview, "_MOST_DECODES", 1)
    assert len(cells(index(paths[name])) ^ exact) <= max(2, 0.15 * len(exact))


@pytest.fixture(scope="module")
def big(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("big")
    subprocess.run([sys.executable, shared / "tools/big_slide.py", folder, "--side", "30000"], check=True)
    return folder


def test_features_do_not_depend_on_the_reader(paths, big):
    import timm
    import torch

    import cdnet.models  # noqa: F401

    torch.manual_seed(0)
    model = timm.create_model("cdnet_small").eval()
    xy = np.array([(7088, 3544), (8860, 3544), (10632, 5316)])
    jobs = [ReadJob(path, xy, 1772) for path in (paths["breast-lobular-40x"], *map(str, sorted(big.iterdir())))]
    fast, ends = stream(jobs)
    slow, _ = stream(jobs, reader="openslide")
    assert [end.reader for end in ends] == ["jpeg", "jpeg2000", "jpeg", "jpeg", "jpeg2000"]
    for pair in zip(fast, slow, strict=True):
        pixels = torch.from_numpy(np.stack([tiles[row] for tiles in pair for row in range(len(xy))]))
        with torch.inference_mode():
            ours, theirs = model(pixels.permute(0, 3, 1, 2) / 255).chunk(2)
        assert torch.cosine_similarity(ours, theirs).min() > 0.999
        assert (ours - theirs).norm(dim=1).max() < 0.25 * torch.pdist(theirs).mean()


def test_a_large_lone_level_is_tiled_in_bounded_memory(big):
    import tracemalloc

    index(big / "ycc40.svs", min_tissue=1)  # Imports are not counted.
    tracemalloc.start()
    try:
        found = index(big / "ycc40.svs")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found.xy) == 17 * 17 and peak < 50e6
