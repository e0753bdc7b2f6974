import shutil

import pytest

from cdnet.config.storage import StorageSettings
from cdnet.errors import Refusal
from cdnet.slide_io import inventory
from cdnet.slides import discover
from cdnet.slides.discover import STORE_MARKER, find_slides


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"x")
    return str(folder)


def ids(*sources):
    return [slide.slide_id for slide in find_slides(list(map(str, sources)))]


def test_ids_are_whole_names_and_stay_text(tmp_path):
    tcga = "TCGA-05-4244-01Z-00-DX1.d4ff32cd-38cf-40ea-8213-45c2b100ac01"
    touch(tmp_path, "a.1.svs", "a.2.svs", f"{tcga}.svs", "007.svs", "7.SVS", "deep/er/1e3.Tiff", "größe 1.ndpi")
    assert ids(tmp_path) == ["007", "1e3", "7", tcga, "a.1", "a.2", "größe 1"]


def test_what_is_not_a_slide_is_skipped(tmp_path):
    touch(tmp_path, "a.svs", "._a.svs", ".hidden/b.svs", "labels.csv", "a.svs.partial", "a.jpg")
    touch(tmp_path, "cdnet-store/c.svs", "results/d.tiff", f"results/{STORE_MARKER}")
    assert ids(tmp_path) == ["a"]
    assert ids(tmp_path / "results") == ["d"]


def test_links_are_followed_once(tmp_path):
    touch(tmp_path, "elsewhere/a.svs", "here/b.svs")
    (tmp_path / "here/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "here/loop").symlink_to(tmp_path / "here")
    (tmp_path / "here/a.svs").symlink_to(tmp_path / "elsewhere/a.svs")
    (tmp_path / "here/broken.svs").symlink_to(tmp_path / "gone.svs")
    assert ids(tmp_path / "here", tmp_path / "here/b.svs") == ["a", "b", "broken"]


def test_a_slide_lists_the_files_beside_it(tmp_path):
    touch(tmp_path, "a.mrxs", "a/Slidedat.ini", "a/Data0000.dat", "b.jpg", "other.jpg")
    (tmp_path / "b.vms").write_text("[Virtual Microscope Specimen]\nImageFile=b.jpg\n")
    names = [[file.removeprefix(f"{tmp_path}/") for file in slide.files] for slide in find_slides([str(tmp_path)])]
    assert names == [["a.mrxs", "a/Data0000.dat", "a/Slidedat.ini"], ["b.vms", "b.jpg"]]


def test_a_dicom_series_is_one_slide(shared, tmp_path):
    series = shutil.copytree(shared / "data/slides/dicom_ybr_full", tmp_path / "case 1")
    for source in (tmp_path, series, sorted(series.iterdir())[1]):
        [slide] = find_slides([str(source)])
        assert (slide.slide_id, len(slide.files)) == ("case 1", 3)
    shutil.copy(shared / "data/slides/dicom_jpeg/camelyon_jpeg.dcm", series)
    touch(series, "corrupted.dcm")
    assert sorted(len(slide.files) for slide in find_slides([str(tmp_path)])) == [1, 1, 3]


def test_refusals_name_the_cause(tmp_path, monkeypatch):
    with pytest.raises(Refusal, match=r"no file or folder at .*absent"):
        ids(tmp_path / "absent")
    with pytest.raises(Refusal, match="No slides in"):
        ids(touch(tmp_path, "notes.txt"))
    with pytest.raises(Refusal, match=r"id 'a': .*one/a\.svs and .*two/a\.tiff"):
        ids(touch(tmp_path, "one/a.svs", "one/b.svs", "two/a.tiff"))
    monkeypatch.setattr(discover, "MAX_SLIDES", 1)
    with pytest.raises(Refusal, match="limit of 1 slides"):
        ids(tmp_path / "one")


def test_every_file_that_might_be_a_slide_is_read_or_named(tmp_path):
    touch(tmp_path, "a.svs", "b.qptiff", "c.btf", "d.mrxs", "d/Data0000.dat", "labels.csv", "a.geojson")
    touch(tmp_path, "deep/e.isyntax", "f.svs.partial", "IM0001", *(f"thumbnails/{n}.png" for n in range(30)))
    (tmp_path / "deep/a.svs").symlink_to(tmp_path / "a.svs")
    said = []
    slides = inventory.find([str(tmp_path)], StorageSettings(), said.append)
    assert [slide.slide_id for slide in slides] == ["a", "b", "c", "d"]
    for message, name in zip(said, ("IM0001", "e.isyntax", "f.svs.partial", "0.png"), strict=True):
        assert name in message
    assert "30 files" in said[-1]


def test_a_file_that_is_given_by_name_and_not_read_is_named(tmp_path):
    touch(tmp_path, "a.svs", "b.vsi")
    said = []
    inventory.find([str(tmp_path / "a.svs"), str(tmp_path / "b.vsi")], StorageSettings(), said.append)
    assert len(said) == 1 and "b.vsi" in said[0]
