import errno
import os
from pathlib import Path

import numpy as np
import openslide_bin
import pytest
import tifffile
from PIL import Image

from cdnet.errors import Refusal
from cdnet.slides.jobs import ReadJob
from cdnet.slides.readers.base import Damaged
from cdnet.slides.readers.jpeg import Jpeg
from cdnet.slides.readers.reference import SourceReader
from cdnet.slides.slide import Box, Slide
from cdnet.slides.sources.openslide import _DISK_FAULT
from cdnet.slides.tiles import TILE_SHAPE, TileReader
from tests.slides.drawing import cells, damage, error, glass, grid, index, read, stream, texture, write_slide

PICTURE = texture(3 * 896, 896, in_focus=False)  # With fine detail, damage could miss what an overview decodes.
ON_A_SEAM = [(1, 3)]
"""Pixels 768 to 1024 across: under the first two tiles."""


@pytest.mark.parametrize("how", ["empty", "noise", "zeros", "middle", "hole"])
@pytest.mark.parametrize("codec", ["jpeg", "33005"])
def test_damage_costs_only_the_tiles_that_it_touches(tmp_path, codec, how):
    path = damage(write_slide(tmp_path / "a.svs", PICTURE, codec=codec), ON_A_SEAM, how)
    found = index(path)
    assert len(found.xy) == 3 and found.note == "some stored tiles are damaged"
    for x in (0, 896):
        with pytest.raises(Refusal, match=rf"a\.svs: the tile at \({x}, 0\) is damaged.*row 1, column 3"):
            read(path, [(x, 0)])
    assert error(read(path, [(1792, 0)])[0], PICTURE[:, 1792:]) < 2


@pytest.mark.parametrize("reader", ["openslide", "auto"])
def test_streams_count_damage_and_keep_rows_aligned(tmp_path, reader):
    cases = [("jpeg", "empty"), ("jpeg", "noise"), ("33005", "noise"), ("deflate", "noise"), ("deflate", "empty")]
    paths = [damage(write_slide(tmp_path / f"{c}-{h}.svs", PICTURE, codec=c), [(1, 5)], h) for c, h in cases]
    tiles, ends = stream([ReadJob(path, grid(3, 1)[::-1], 896) for path in paths], reader=reader)
    assert [(end.damaged, end.error) for end in ends] == [(1, None)] * len(cases)
    for kept in tiles:
        assert kept.keys() == {0, 2}
        assert error(kept[0], PICTURE[:, 1792:]) < 2 and error(kept[2], PICTURE[:, :896]) < 2


def test_a_damaged_small_level_hides_no_tissue(tmp_path):
    path = damage(write_slide(tmp_path / "a.svs", PICTURE, levels=(1, 4)), [(0, 0)], "noise", page=1)
    found = index(path)
    assert found.tissue.tolist() == [1, 1, 1] and found.note is None


RIGHT_SIDE = [(row, column) for row in range(4) for column in range(6, 11)]


@pytest.mark.parametrize("reader", ["auto", "openslide"])
def test_empty_stored_tiles_under_tissue_are_damage_however_many(tmp_path, reader):
    path = damage(write_slide(tmp_path / "a.tif", PICTURE, aperio=False, levels=(1, 4)), RIGHT_SIDE, "empty")
    with pytest.raises(Damaged):
        TileReader(Slide(path), 896, reader).read(1792, 0, np.empty(TILE_SHAPE, np.uint8))


@pytest.mark.parametrize("levels", [(1,), (1, 4)])
def test_unscanned_areas_of_a_sparse_tiff_are_white(tmp_path, levels):
    picture = np.where(np.arange(3 * 896)[:, None] < 1536, PICTURE, np.uint8(255))
    path = damage(write_slide(tmp_path / "a.tif", picture, aperio=False, levels=levels), RIGHT_SIDE, "empty")
    assert cells(index(path)) == {(0, 0), (1, 0)}
    for reader in ("auto", "openslide"):
        TileReader(Slide(path), 896, reader).read(896, 0, tile := np.empty(TILE_SHAPE, np.uint8))
        assert (tile[:, 640:] == 255).all() and error(tile[:, :640], PICTURE[:, 896:1536]) < 2


@pytest.mark.parametrize("offset", [10**9, 2**64 - 1])
def test_a_stored_tile_past_the_end_of_a_sparse_file_is_damage_and_costs_no_other(tmp_path, offset):
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for reduced, picture in enumerate((PICTURE, glass(672, 224))):
            tiff.write(picture, tile=(256, 256), compression="jpeg", subfiletype=reduced)
    with tifffile.TiffFile(damage(path, RIGHT_SIDE, "empty"), mode="r+b") as tiff:
        tiff.pages[0].tags["TileOffsets"].overwrite([offset, *tiff.pages[0].dataoffsets[1:]])
    tiles, tile = TileReader(Slide(str(path)), 896), np.empty(TILE_SHAPE, np.uint8)
    with pytest.raises(Damaged):
        tiles.read(0, 0, tile)
    tiles.read(512, 0, tile)
    assert error(tile, PICTURE[:, 512:1408]) < 2


def test_a_slide_that_is_mostly_damage_fails(tmp_path):
    most = [(row, column) for row in range(4) for column in range(1, 11)]
    found = index(damage(write_slide(tmp_path / "a.svs", PICTURE), most, "noise"))
    assert found.status == "failed" and "unreadable" in found.reason


def test_openslide_reads_on_after_a_failed_read(tmp_path):
    path = damage(write_slide(tmp_path / "a.svs", PICTURE), [(1, 1)], "noise")
    tiles, tile = TileReader(Slide(path), 896, "openslide"), np.empty(TILE_SHAPE, np.uint8)
    with pytest.raises(Damaged):
        tiles.read(0, 0, tile)
    tiles.read(896, 0, tile)
    assert error(tile, PICTURE[:, 896:1792]) < 2


def test_files_that_are_not_slides_are_unreadable(tmp_path):
    (tmp_path / "empty.svs").touch()
    (tmp_path / "text.svs").write_text("<html>403 Forbidden</html>")
    for name, levels in (("half.svs", (1,)), ("half-pyramid.svs", (1, 4))):
        whole = Path(write_slide(tmp_path / name, PICTURE, levels=levels)).read_bytes()
        (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    Image.fromarray(PICTURE).save(tmp_path / "a.mrxs", "JPEG")
    Image.fromarray(PICTURE).save(tmp_path / "picture.tif", "JPEG")
    causes = {
        "empty.svs": "the file is empty",
        "text.svs": "not a whole-slide image",
        "half.svs": "cut short",
        "half-pyramid.svs": "cut short",
        "a.mrxs": "data folder",
        "picture.tif": "not a whole-slide image",
        "absent.svs": "No such file",
    }
    for name, cause in causes.items():
        found = index(tmp_path / name)
        assert found.status == "failed" and found.reason.startswith("unreadable") and cause in found.reason, name


def test_a_bug_in_a_reader_is_not_taken_for_damage(tmp_path, monkeypatch):
    tiles = TileReader(Slide(write_slide(tmp_path / "a.svs", PICTURE)), 896)
    monkeypatch.setattr(Jpeg, "decode", lambda self, data: np.zeros(5).reshape(2, 2))
    with pytest.raises(ValueError, match="cannot reshape"):
        tiles.read(0, 0, np.empty(TILE_SHAPE, np.uint8))


def test_openslide_still_words_a_disk_fault_as_we_expect():
    assert f"{_DISK_FAULT} reading file".encode() in Path(openslide_bin.libopenslide1._name).read_bytes()


def test_a_failing_disk_is_not_taken_for_damage_nor_for_another_format(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    path = damage(write_slide(tmp_path / "a.svs", PICTURE, codec="deflate"), ON_A_SEAM, "noise")
    with Slide(path) as slide:
        reader, box = SourceReader(slide, slide.levels[0], 1), Box(0, 0, 896, 896)
        with pytest.raises(Damaged):
            reader.read(box)
        monkeypatch.setattr(os, "pread", fail)
        with pytest.raises(Refusal, match="unreadable: Input/output"):
            reader.read(box)
    monkeypatch.setattr("cdnet.slides.tiff.directories", fail)
    with pytest.raises(Refusal, match="unreadable: Input/output error"):
        Slide(path)
