"""Files whose levels, pages or scale are not what they first seem."""

import numpy as np
import pytest
import tifffile

from cdnet.artifacts import tile_index
from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.errors import Refusal
from cdnet.slides.jobs import IndexJob
from cdnet.slides.pyramid import true_downsample
from cdnet.slides.scale import find_scale
from cdnet.slides.tiling import index_slides
from tests.slides.drawing import cells, error, glass, index, paint, read, texture, write_slide

PICTURE = paint(glass(2240, 1344), 1792, 896, 448, 448)
"""At 1 µm per pixel, one tile of tissue in the far corner."""
CORNER = {(4, 2)}


def write_pages(path, pages, description=None):
    """Each page is its pixels, and whether it is marked as reduced."""
    options = {"tile": (128, 128), "compression": "jpeg", "metadata": None, "description": description}
    scale = {"resolution": (1e4, 1e4), "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path) as tiff:
        for pixels, is_reduced in pages:
            tiff.write(pixels, subfiletype=int(is_reduced), **options, **scale)
    return str(path)


def padded(pixels):
    height, width = pixels.shape[:2]
    return np.pad(pixels, ((0, -height % 128), (0, -width % 128), (0, 0)), constant_values=243)


@pytest.mark.parametrize("reader", ["auto", "openslide"])
def test_padded_levels_leave_the_tissue_in_its_place(tmp_path, reader):
    pages = [(padded(PICTURE[::factor, ::factor]), factor > 1) for factor in (1, 2, 4, 8)]
    found = index(write_pages(tmp_path / "a.tif", pages), reader=reader)
    assert cells(found) == CORNER and found.tissue[0] > 0.9
    assert found.corrected_levels == ((0, 1), (1, 2), (2, 4))


def test_tiles_are_read_from_the_right_place_of_a_padded_level(tmp_path):
    path = write_pages(tmp_path / "a.tif", [(padded(PICTURE), False), (padded(PICTURE[::2, ::2]), True)])
    [pixels] = read(path, [(448, 448)], mpp=0.25)
    assert error(pixels[:448], PICTURE[448::2, 448::2]) < 1


@pytest.mark.parametrize(
    ("full", "level", "expected"),
    [
        ((9216, 5120), (5120, 3072), 2),
        ((9216, 9216), (5120, 5120), 2),
        ((9216, 9216), (3072, 3072), None),  # Shrunk by 3, or by 4 and padded.
        ((36864, 36864), (12288, 12288), 3),
        ((9001, 6001), (2250, 1500), 4),
        ((9000, 6000), (3600, 2400), 2.5),
        ((9000, 6000), (1280, 431), None),
    ],
)
def test_the_downsample_that_a_size_stands_for(full, level, expected):
    reported = (full[0] / level[0] + full[1] / level[1]) / 2
    assert true_downsample(full, level, (1024, 1024), reported) == expected


def test_a_label_among_the_levels_is_not_taken_for_the_slide(tmp_path):
    pages = [(PICTURE, False), (PICTURE[::2, ::2], True), (texture(600, 600), True)]
    assert cells(index(write_pages(tmp_path / "a.tif", pages))) == CORNER


def test_only_the_first_focal_plane_is_read(tmp_path):
    planes = [(PICTURE, False), (glass(2240, 1344), False)]
    path = write_pages(tmp_path / "a.svs", planes, "Aperio Image|AppMag = 10|MPP = 1.0")
    found = index(path)
    assert cells(found) == CORNER and read(path, found.xy)[0, ..., 1].mean() < 160

    # Features of the other plane, at the same corners, must not be found again.
    alone = index(write_pages(tmp_path / "b.svs", planes[:1], "Aperio Image|AppMag = 10|MPP = 1.0"))
    assert cells(alone) == CORNER and tile_index.facts_of(alone)["grid"] != tile_index.facts_of(found)["grid"]


@pytest.mark.parametrize("size", [(2240, 1344), (900, 1300)])
def test_a_tiff_of_several_scans_is_refused(tmp_path, size):
    found = index(write_pages(tmp_path / "a.tif", [(PICTURE, False), (texture(*size), False)]))
    assert found.status == "failed" and "2 full-resolution pages" in found.reason


def test_unmarked_levels_and_labels_are_not_taken_for_other_scans(tmp_path):
    pages = [(PICTURE, False), (PICTURE[::2, ::2], False), (texture(300, 300), False)]
    assert cells(index(write_pages(tmp_path / "a.tif", pages))) == CORNER


def test_the_setting_scales_only_slides_that_state_no_scale(tmp_path):
    stated = [{"mpp": 1.0}, {"mpp": None, "power": 10}, {"mpp": None}, {"mpp": 352.8}, {"mpp": 0.005}]
    jobs = [IndexJob(write_slide(tmp_path / f"{n}.svs", texture(900, 900), **tags)) for n, tags in enumerate(stated)]
    jobs.append(IndexJob(jobs[0].path, mpp=0.8))
    found = index_slides(jobs, TilingSettings(mpp=0.5), ReadingSettings(workers=1))
    assert [slide.mpp for _, slide in found] == [1.0, 1.0, 0.5, 0.5, 0.5, 0.8]


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"mpp-x": "2"}, "too coarse"),
        ({"mpp-x": "0.25", "mpp-y": "0.5"}, "not square"),
        ({"mpp-x": "0", "objective-power": "40"}, "contradicts tiling.mpp"),
    ],
)
def test_only_the_sheet_overrules_a_scale_that_may_be_true(stated, cause):
    properties = {f"openslide.{name}": value for name, value in stated.items()}
    with pytest.raises(Refusal, match=f"{cause}.*the sheet's mpp column[.]"):
        find_scale(properties, fallback=0.5)
    assert find_scale(properties, override=0.5).mpp == 0.5
