"""Regions from ASAP's XML, and masks that go out as outlines and come back."""

import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from shapely.geometry import shape

from cdnet.errors import Refusal
from cdnet.slides.detection import Rules, index_slide
from cdnet.slides.jobs import IndexJob
from cdnet.slides.outlines import as_geojson, is_unedited
from cdnet.slides.polygons import fill
from cdnet.slides.regions import drawn_masks, region_mask
from tests.slides.drawing import cells, glass, index, paint, texture, write_leica, write_slide

T = 896


def square(left, top, side=1, unit=100):
    return [((left + dx * side) * unit, (top + dy * side) * unit) for dx, dy in ((0, 0), (1, 0), (1, 1), (0, 1))]


def annotation(corners, group="None", kind="Polygon"):
    points = [f'<Coordinate Order="{n}" X="{x}" Y="{y}" />' for n, (x, y) in enumerate(corners)]
    points = "".join(points[::2] + points[1::2])  # Only `Order` says which comes first.
    return f'<Annotation Type="{kind}" PartOfGroup="{group}"><Coordinates>{points}</Coordinates></Annotation>'


def asap(*annotations, **parents):
    groups = "".join(f'<Group Name="{name}" PartOfGroup="{parent}" />' for name, parent in parents.items())
    parts = f"<Annotations>{''.join(annotations)}</Annotations><AnnotationGroups>{groups}</AnnotationGroups>"
    return f'<?xml version="1.0"?>\n<ASAP_Annotations>{parts}</ASAP_Annotations>'


def feature(corners, class_name=None):
    geometry = {"type": "Polygon", "coordinates": [[*corners, corners[0]]]}
    return {"type": "Feature", "geometry": geometry, "properties": {"classification": class_name}}


def inside(folder, text):
    (folder / "a.xml").write_text(text)
    return {(x, y) for y, x in np.argwhere(region_mask(str(folder / "a.xml"), 100, 3, 3)).tolist()}


ALL = set(np.ndindex(3, 3))
WHOLE, CENTRE = square(0, 0, 3), square(1, 1)
COMMAS = [("0,5", "0,25"), ("99,5", "0"), ("99,5", "1,0e2"), ("0", "99,75")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (asap(annotation(square(2, 0), kind="Spline"), annotation(CENTRE, kind="Rectangle")), {(2, 0), (1, 1)}),
        (asap(annotation(CENTRE), annotation(WHOLE, kind="PointSet"), annotation([(5, 5)], kind="Dot")), {(1, 1)}),
        (asap(annotation(COMMAS)), {(0, 0)}),
        (asap(annotation(CENTRE, "_2"), annotation(WHOLE, "_0"), annotation(CENTRE, "_1")), ALL - {(1, 1)}),
        (asap(annotation(WHOLE, "Tumor"), annotation(CENTRE, "Exclusion")), ALL - {(1, 1)}),
        (asap(annotation(WHOLE, "metastases"), annotation(CENTRE, "normal")), ALL - {(1, 1)}),
        (asap(annotation(square(0, 0), "tumor"), annotation(CENTRE, "normal")), {(0, 0), (1, 1)}),
        (asap(annotation(CENTRE, "fat"), fat="Ignore*"), ALL - {(1, 1)}),
        (asap(annotation(CENTRE, "a"), a="b", b="a"), {(1, 1)}),
    ],
)
def test_asap_regions(tmp_path, text, expected):
    assert inside(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<Annotations><Annotation><Regions><Region/></Regions></Annotation></Annotations>", "Aperio ImageScope"),
        ("<OME/>", "root element is <OME>"),
        ('<!DOCTYPE a [<!ENTITY b "c"><!ENTITY d "&b;&b;">]><ASAP_Annotations a="&d;"/>', "DOCTYPE"),
        (asap(annotation(WHOLE))[:-5], "unclosed token"),
        ("", "no element found"),
        (asap(annotation([("1.000,5", 0), *WHOLE])), "X='1.000,5', which is not a number"),
        (asap(annotation([("nan", 0), *WHOLE])), "not a number of pixels"),
        (asap(annotation([(5, 5)], kind="Dot")), "no annotation with an area"),
        (asap(annotation(square(9, 9))), "lie off the slide"),
    ],
)
def test_other_xml_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(Refusal, match=rf"a\.xml.*{cause}"):
        inside(tmp_path, text)


def test_asap_counts_from_level_0_and_qupath_from_the_scanned_area(tmp_path):
    slide = write_leica(tmp_path / "a.scn", texture(2 * T, T), x=T, y=T, side=4 * T)
    (tmp_path / "a.xml").write_text(asap(annotation(square(2, 1, unit=T))))
    (tmp_path / "a.geojson").write_text(json.dumps(feature(square(1, 0, unit=T))))
    for name in ("a.xml", "a.geojson"):
        assert index(slide, regions=tmp_path / name).xy.tolist() == [[2 * T, T]]


@given(seed=st.integers(0, 1000))
def test_filling_agrees_with_shapely(seed):
    rings = np.random.default_rng(seed).uniform(-50, 250, (3, 7, 2))
    areas = shapely.make_valid(shapely.polygons(rings), method="structure", keep_collapsed=False)
    y, x = (np.indices((20, 25)) + 0.5) * 7.3
    assert (fill(list(areas), 7.3, 20, 25) == shapely.contains_xy(shapely.union_all(areas), x, y)).all()


@given(seed=st.integers(0, 1000), share=st.sampled_from([0, 0.3, 0.6, 0.8, 1]), step=st.sampled_from([12.7, 28, 55.53]))
def test_any_mask_comes_back_from_its_outlines(tmp_path_factory, seed, share, step):
    noise = np.random.default_rng(seed).random((11, 14))
    tissue, ink = noise < share, noise > (1 + share) / 2
    path = tmp_path_factory.getbasetemp() / "outlines.geojson"
    path.write_bytes(as_geojson(tissue, ink, step, is_detected=True))
    back = drawn_masks(str(path), step, *noise.shape)
    assert (back.tissue == tissue).all() and (back.ink == ink).all()
    assert all(shape(one["geometry"]).is_valid for one in json.loads(path.read_bytes())["features"])


def test_only_the_detectors_own_file_is_unedited():
    ring = np.pad([[False]], 1, constant_values=True)
    data = as_geojson(ring, np.zeros_like(ring), 10, is_detected=True)
    [outline] = json.loads(data)["features"]
    assert [len(ring) for ring in outline["geometry"]["coordinates"]] == [5, 5]
    assert is_unedited(data)
    assert not is_unedited(data.replace(b"[30,30]", b"[40,40]"))
    assert not is_unedited(as_geojson(ring, np.zeros_like(ring), 10, is_detected=False))


def test_a_mask_adds_glass_and_ink_removes_tissue_and_keeps_to_the_regions(tmp_path):
    picture = paint(glass(4 * T, T), 0, 0, 2 * T, T)
    picture[300:600, T + 300 : T + 600] = 10
    slide = write_slide(tmp_path / "a.svs", picture)
    found = index(slide)
    assert (cells(found), found.n_inked) == ({(0, 0)}, 1)
    outlines = json.loads(as_geojson(found.mask.tissue, found.mask.ink, found.mask.step, True))["features"]

    def corrected(*features, regions=None):
        (tmp_path / "mask.geojson").write_text(json.dumps(features))
        job = IndexJob(slide, regions=regions, mask=str(tmp_path / "mask.geojson"))
        return index_slide(job, "auto", 1, Rules(0.15, 0.02, True))

    same = corrected(*outlines)
    assert (cells(same), same.n_inked) == ({(0, 0)}, 1)
    added = [feature(square(1, 0, unit=T)), feature(square(3, 0, unit=T), "Tumor")]
    edited = [*outlines, *added, feature(square(0, 0, unit=T), "Ignore*")]
    assert cells(corrected(*edited)) == {(1, 0), (3, 0)}
    (tmp_path / "regions.geojson").write_text(json.dumps(feature(square(0, 0, 3, unit=T))))
    assert cells(corrected(*edited, regions=str(tmp_path / "regions.geojson"))) == {(1, 0)}
    assert corrected().reason == "its file in cohort.masks outlines no tissue."
