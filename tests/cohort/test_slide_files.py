"""Which files are slides of a cohort, and under which ids."""

import pytest

from cdnet.artifacts.lineage import Lineage
from cdnet.config.settings import load_settings
from cdnet.graph.plan import PlannedSlide
from cdnet.operations.cohort_check import check_cohort
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.slide_io.annotation_files import files_by_slide
from cdnet.slides import discover
from tests.cohort.checking import check, column
from tests.slides.test_discover import ids, touch
from tests.support import write_sheet

NAMES = [f"s{n}" for n in range(20)]


def sheet(ending="", title="slide_id"):
    return [(title, "label"), *((name + ending, "ab"[n % 2]) for n, name in enumerate(NAMES))]


def test_an_ome_tiff_has_a_double_extension_unless_that_would_take_another_slides_id(tmp_path):
    touch(tmp_path, "a.ome.tif", "b.OME.TIFF", "c.1.ome.btf", "d.svs", "d.ome.tif", "home.tif")
    assert ids(tmp_path) == ["a", "b", "c.1", "d", "d.ome", "home"]


@pytest.mark.parametrize("title", ["slide_id", "patient_id"])
@pytest.mark.parametrize("ending", ["", ".ome", ".ome.tif"])
def test_a_sheet_may_write_an_ome_tiff_in_any_way(tmp_path, ending, title):
    slides = touch(tmp_path / "slides", *(f"{name}.ome.tif" for name in NAMES))
    result = check(tmp_path, {"a.csv": sheet(ending, title)}, slides=[slides])
    assert column(result, "label") == dict(sheet()[1:])


def test_slides_that_were_recorded_with_ome_in_their_ids_keep_their_split(tmp_path, monkeypatch):
    def scan(content):
        for name in NAMES:
            (tmp_path / f"{name}.ome.tif").write_text(name + content)

    labels = str(write_sheet(tmp_path / "a.csv", sheet(".ome")))
    request = Request("run", str(tmp_path / "store"), load_settings("tiny"), [str(tmp_path)], labels, project="p")
    scan("first")
    with monkeypatch.context() as patch:
        patch.setattr(discover, "without_ome", lambda name: name)
        before = prepare(request, lambda _: None).plan.slides
    splits = {slide.slide_id.removesuffix(".ome"): slide.case.side for slide in before}
    assert before[0].slide_id == "s0.ome"

    scan("again")  # Now only the ids tell who is who.
    assert {slide.slide_id: slide.case.side for slide in prepare(request, lambda _: None).plan.slides} == splits
    assert column(check_cohort(request, lambda _: None), "split") == splits
    assert Lineage.of(before).knows(PlannedSlide(slide_id="s0", content="another scan"))


def test_regions_may_be_named_with_ome(tmp_path):
    touch(tmp_path, "a.ome.tif", "a.ome.geojson", "b.svs", "b.ome.geojson")
    assert files_by_slide(tmp_path, discover.find_slides([str(tmp_path)])) == {
        "a": [tmp_path / "a.ome.geojson"],
        "b": [],
    }


def test_pictures_alone_are_slides(tmp_path):
    assert ids(touch(tmp_path, "a.png", "deep/b.JPG", "c.jpeg")) == ["a", "b", "c"]


def test_beside_slides_a_picture_counts_only_if_the_sheet_names_its_file(tmp_path):
    folder = tmp_path / "slides"
    touch(folder, *(f"{name}.svs" for name in NAMES), "s0.png", "thumbnails/s1.jpg", "core.png", "bare.png")
    table = [*sheet(), ("core.png", "a"), ("bare", "b")]
    for sources in ([folder], folder.iterdir()):  # The second is what a shell makes of `slides/*`.
        result = check(tmp_path, {"a.csv": table}, "cohort.patient_pattern=.+", slides=list(map(str, sources)))
        assert column(result, "label").keys() == {*NAMES, "core"}
        assert "plain pictures" in result["said"] and "bare.png" in result["said"]
