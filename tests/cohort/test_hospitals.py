"""TCGA's site codes, and the hospitals behind them."""

import csv

import numpy as np
import pytest

import cdnet
from cdnet.cohort.hospitals import similar_names
from cdnet.errors import Refusal
from cdnet.planning import split
from tests.cohort.checking import check, column
from tests.support import by_slide, write_bags, write_sheet

# Each of four hospitals has one code for each class. A spreadsheet would take 05 for a number, and NA for a blank.
CODES = ("05", "NA", "1A", "1B", "2A", "2B", "3A", "3B")
HOSPITALS = ("St. Mary's", "St Marys", "Leeds", "Leeds", "Oslo", "Oslo", "Turin", "Turin")
SITE_TABLE = [("TSS Code", "Source Site"), *zip(CODES, HOSPITALS, strict=True)]
LABELS = {f"TCGA-{CODES[n % 8]}-{n:04}-01Z-00-DX1": ("LUAD", "LUSC")[n % 2] for n in range(48)}
SHEET = [("slide_id", "label"), *LABELS.items()]


def evaluate(folder, tables, settings=()):
    rng = np.random.default_rng(0)
    features = write_bags(folder / "f.parquet", {slide: rng.normal(size=(2, 3)) for slide in LABELS})
    sheets = [write_sheet(folder / f"{at}.csv", table) for at, table in enumerate(tables)]
    settings = {"mil.classifier": "mean_pooling", "mil.folds": 2, "mil.site_folds": 2, **dict(settings)}
    return cdnet.evaluate(features, sheets, store=folder / "store", settings=settings).json


@pytest.mark.parametrize("has_site_column", [False, True])
@pytest.mark.parametrize("saved_by_excel", [False, True])
def test_the_table_puts_a_hospitals_codes_in_one_split(tmp_path, has_site_column, saved_by_excel):
    def as_saved(code):
        return code.lstrip("0") if saved_by_excel else code

    table = [(as_saved(code), name) for code, name in SITE_TABLE]
    with_codes = [("slide_id", "label", "site"), *((s, label, as_saved(s[5:7])) for s, label in LABELS.items())]
    result = check(tmp_path, {"l.csv": with_codes if has_site_column else SHEET, "sites.csv": table}, "split.by=site")
    assert set(column(result, "site").values()) == {"St. Mary's", "Leeds", "Oslo", "Turin"}
    assert len({(row["site"], row["split"]) for row in result["cohort"]}) == 4
    assert not result["warnings"]


def test_a_hospital_column_is_preferred_to_a_column_of_codes(tmp_path):
    names = dict(SITE_TABLE)
    rows = [(slide, label, slide[5:7], names[slide[5:7]]) for slide, label in LABELS.items()]
    result = check(tmp_path, {"l.csv": [("slide_id", "label", "site", "hospital"), *rows]})
    assert set(column(result, "site").values()) == set(HOSPITALS)


def test_only_hospitals_give_a_site_held_out_score(tmp_path):
    assert "site_held_out" not in evaluate(tmp_path, [SHEET])
    assert "site_held_out" in evaluate(tmp_path, [SHEET, SITE_TABLE])


def test_a_new_split_by_codes_of_one_class_is_refused_and_an_existing_one_is_kept(tmp_path, monkeypatch):
    by_site = {"split.by": "site"}
    with pytest.raises(Refusal, match=r"each of the 8 holds one class.*GDC's table"):
        evaluate(tmp_path, [SHEET], by_site)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(split, "refuse_split_by_project_codes", lambda cases: None)
        first = evaluate(tmp_path, [SHEET], by_site)
    again = evaluate(tmp_path, [SHEET], by_site)
    assert by_slide(again["predictions"]) == by_slide(first["predictions"])
    assert "site_held_out" not in again


def test_a_code_that_the_table_lacks_is_named(tmp_path):
    assert "1 TCGA site code (3B)" in check(tmp_path, {"l.csv": SHEET, "sites.csv": SITE_TABLE[:-1]})["said"]


def test_a_code_with_two_hospitals_is_refused(tmp_path):
    with pytest.raises(Refusal, match=r"Line 10 .* code 05 to Oslo"):
        check(tmp_path, {"l.csv": SHEET, "sites.csv": [*SITE_TABLE, ("5", "Oslo")]})


@pytest.mark.parametrize(
    ("one", "other", "similar"),
    [
        ("Duke", "Duke University", True),
        ("UNC", "University of North Carolina", True),
        ("Christiana Care", "Christiana Healthcare", True),
        ("International Genomics Conosrtium", "International Genomics Consortium", True),
        ("University of Miami", "University of Minnesota", False),
        ("Hospital A", "Hospital B", False),
        ("Site 12", "Site 21", False),
    ],
)
def test_similar_names(one, other, similar):
    assert bool(similar_names([one, other])) == similar


def test_every_lung_hospital_that_gdc_spells_in_two_ways_is_joined_or_pointed_out(shared, tmp_path):
    sheets = [shared / "data/tcga_lung_features/labels.csv", shared / "data/tcga/tcga-institution-sites.csv"]
    result = check(tmp_path, sheets)
    rows = csv.DictReader((shared / "data/tcga_features/labels.csv").read_text().splitlines())
    hospital_of = {row["slide"]: row["hospital"] for row in rows}
    spellings = {}
    for slide, site in column(result, "site").items():
        spellings.setdefault(hospital_of[slide], set()).add(site)
    (warning,) = result["warnings"]
    assert len(spellings) == 38
    for names in spellings.values():
        assert all((repr(name) in warning) == (len(names) > 1) for name in names)
