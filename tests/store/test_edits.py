"""Saving a slide's edits, and drawing them on its mask."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cdnet.errors import Corrupt, Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.slides.geojson import read_geojson
from cdnet.slides.mask import SlideMask
from cdnet.slides.strokes import Stroke, apply_strokes
from cdnet.store.backends import storage_at
from cdnet.store.edits import MAX_POINTS, MAX_REASON, MAX_STROKES, Edits, load_edits, save_edits

SLIDE = PlannedSlide(slide_id="a", content="one")
TRIANGLE = [(100.0, 50.0), (108.0, 50.0), (100.0, 58.0)]


def box(action, left, top, right, bottom):
    return Stroke(action, [(left, top), (right, top), (right, bottom), (left, bottom)])


@pytest.fixture
def storage(tmp_path):
    return storage_at(str(tmp_path))


def test_each_save_is_a_new_file_that_only_its_own_slide_gets(storage):
    first = save_edits(storage, SLIDE, Edits([Stroke("remove", TRIANGLE)], True, "folded"), "run", (100, 50))
    others = [PlannedSlide(slide_id="a", content="two"), PlannedSlide(slide_id="copy", content="one")]
    assert load_edits(storage, [SLIDE]) == {"a": first} and load_edits(storage, others) == {}
    [file] = [Path(info.uri) for info in storage.listing("edits").values()]
    [in_qupath] = read_geojson(file.read_bytes())
    assert in_qupath.area.bounds == (0, 0, 8, 8) and in_qupath.is_cut_out

    for number, message in ((0, "Someone else has saved"), (5, "no edits numbered 5")):
        with pytest.raises(Refusal, match=message):
            save_edits(storage, SLIDE, replace(first, number=number), "run")
    save_edits(storage, SLIDE, Edits(number=1), "run")
    assert load_edits(storage, [SLIDE]) == {"a": Edits(number=2)} and file.exists()


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (Edits([Stroke("add", TRIANGLE[:2])]), "at least 3 points"),
        (Edits([Stroke("add", [*TRIANGLE, (np.nan, 0)])]), "finite"),
        (Edits([Stroke("paint", TRIANGLE)]), "add or remove"),
        (Edits([Stroke("add", TRIANGLE)] * (MAX_STROKES + 1)), "1,000 strokes"),
        (Edits([Stroke("add", TRIANGLE * MAX_POINTS)]), "100,000 points"),
        (Edits(reason="x" * (MAX_REASON + 1)), "500 characters"),
        (Edits(reason="\ud800"), "not text"),
    ],
)
def test_bad_edits_are_refused_and_not_stored(storage, edits, message):
    with pytest.raises(Refusal, match=message):
        save_edits(storage, SLIDE, edits, "run")
    assert not storage.listing("edits")


def test_a_damaged_or_later_file_is_named(storage, tmp_path):
    save_edits(storage, SLIDE, Edits(excluded=True), "run")
    [file] = tmp_path.glob("edits/*/*")
    file.write_text(json.dumps({"cdnet": {"version": 2}}))
    with pytest.raises(Refusal, match="Upgrade cdnet"):
        load_edits(storage, [SLIDE])
    file.write_text("{")
    with pytest.raises(Corrupt, match=file.name):
        load_edits(storage, [SLIDE])


def test_strokes_apply_in_order_from_the_origin_and_added_tissue_replaces_ink():
    mask = SlideMask(np.zeros((2, 4), bool), np.ones((2, 4), bool), 10, (100, 50))
    strokes = [box("add", 0, 0, 130, 60), box("remove", 110, 0, 120, 900), box("add", 500, 0, 600, 900)]
    edited = apply_strokes(mask, strokes)
    assert edited.tissue.tolist() == [[1, 0, 1, 0], [0, 0, 0, 0]]
    assert edited.ink.tolist() == [[0, 0, 0, 1], [1, 1, 1, 1]] and not mask.tissue.any()


def test_both_loops_of_a_stroke_that_crosses_itself_count():
    glass = np.zeros((9, 9), bool)
    bow = Stroke("add", [(0, 0), (9, 9), (9, 0), (0, 9)])
    tissue = apply_strokes(SlideMask(glass, glass, 1), [bow]).tissue
    assert tissue[4, 1] and tissue[4, 7] and not tissue[1, 4]
