"""No person is in two splits, and nothing but the tissue tells the classes apart."""

import csv
import re
import shlex
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.artifacts.cautions import about_scanners
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.slides.outlines import as_geojson
from tests.cohort.checking import check, column
from tests.support import write_sheet

# Forty slides, twenty cases and ten people.
SLIDES = [f"s{n}" for n in range(40)]
CASES = [f"c{n // 2}" for n in range(40)]
PEOPLE = [f"m{n // 4}" for n in range(40)]
LABELS = ["ab"[n // 4 % 2] for n in range(40)]
PERSON_OF = dict(zip(SLIDES, PEOPLE, strict=True))
TITLES = ["case_id", "Case", "patient_id", "subject_id", "MRN", "Medical record number", "Pt ID", "anon_mrn"]


def table(**columns):
    return [tuple(columns), *zip(*columns.values(), strict=True)]


def empty_slides(folder, names):
    (folder / "slides").mkdir()
    for name in names:
        (folder / "slides" / name).write_text(name)
    return [str(folder / "slides")]


@given(st.sampled_from(TITLES[:5]), st.sampled_from(TITLES), st.booleans())
def test_the_coarser_id_is_the_person_whatever_the_columns_are_called(fine, coarse, backwards):
    rows = table(**{"slide": SLIDES, fine: CASES, coarse: PEOPLE, "label": LABELS})
    with tempfile.TemporaryDirectory() as folder:
        result = check(Path(folder), {"l.csv": [row[::-1] if backwards else row for row in rows]})
    assert column(result, "patient_id") == PERSON_OF
    assert f"Patients are read from the column {coarse!r}." in result["said"]


def test_a_persons_cases_are_found_in_two_sheets(tmp_path):
    header, *rows = table(slide=SLIDES, case_id=CASES, MRN=PEOPLE, label=LABELS)
    with pytest.raises(Refusal, match="10 patients in more than one split"):
        check(tmp_path, {"train.csv": [header, *rows[::4]], "test.csv": [header, *rows[2::4]]})


@pytest.mark.parametrize("holder", ["slides.csv", "cases.csv"])
def test_sheets_join_by_case_and_split_by_person(tmp_path, holder):
    columns = {"slides.csv": {"slide": SLIDES, "case_id": CASES}, "cases.csv": {"case_id": CASES, "label": LABELS}}
    columns[holder]["MRN"] = PEOPLE
    result = check(tmp_path, {name: table(**own) for name, own in columns.items()})
    assert column(result, "patient_id") == PERSON_OF


@pytest.mark.parametrize(
    "others",
    [{"case": [n // 4 % 2 for n in range(40)]}, {"patient_name": ["Jo Smith"] * 40}, {"MRN": [""] * 40}],
)
def test_a_column_that_holds_no_ids_is_passed_over(tmp_path, others):
    result = check(tmp_path, {"l.csv": table(slide=SLIDES, patient_id=PEOPLE, label=LABELS, **others)})
    assert column(result, "patient_id") == PERSON_OF


def test_an_empty_patient_column_gives_way_to_a_filled_one(tmp_path):
    result = check(tmp_path, {"l.csv": table(slide=SLIDES, patient_id=[""] * 40, MRN=PEOPLE, label=LABELS)})
    assert column(result, "patient_id") == PERSON_OF


@pytest.mark.parametrize("numbers", [[f"m{(n + 1) // 2}" for n in range(40)], ["", "", *PEOPLE[2:]]])
def test_ids_that_cross_or_have_gaps_are_refused_until_one_is_named(tmp_path, numbers):
    sheets = {"l.csv": table(slide=SLIDES, case_id=CASES, MRN=numbers, label=LABELS)}
    with pytest.raises(Refusal, match=r"'MRN'.*cohort\.patient_column"):
        check(tmp_path, sheets)
    assert set(column(check(tmp_path, sheets, "cohort.patient_column=case_id"), "patient_id").values()) == set(CASES)


def settings_in(refusal):
    return [shlex.split(text)[0] for text in re.findall(r"--set ('.*?'|\S+(?=\.(?: |$)))", str(refusal.value))]


@pytest.mark.parametrize("title", ["Hospital No", "Accession Number", "Study ID", "specimen_id", "Lab #"])
@pytest.mark.parametrize("cases", [{"case_id": CASES}, {}])
def test_an_unknown_id_that_groups_the_patients_is_refused_with_settings_that_work(tmp_path, title, cases):
    sheets = {"l.csv": table(slide=SLIDES, label=LABELS, **cases, **{title: PEOPLE})}
    with pytest.raises(Refusal, match="would count as two patients") as refusal:
        check(tmp_path, sheets)
    shared, apart = settings_in(refusal)
    assert column(check(tmp_path, sheets, shared), "patient_id") == PERSON_OF
    assert len(set(column(check(tmp_path, sheets, apart), "patient_id").values())) == (20 if cases else 40)


def test_ids_of_blocks_batches_and_specimens_within_a_person_are_passed_over(tmp_path):
    others = {"block_no": [n % 8 for n in range(40)], "batch_id": [n // 12 for n in range(40)], "specimen_id": CASES}
    result = check(tmp_path, {"l.csv": table(slide=SLIDES, patient_id=PEOPLE, label=LABELS, **others)})
    assert column(result, "patient_id") == PERSON_OF


@pytest.mark.parametrize(("damaged", "cause"), [("1", "leading zeros"), ("1.23457E+11", "spreadsheet has rounded")])
def test_a_patient_id_that_a_spreadsheet_damaged_is_refused(tmp_path, damaged, cause):
    patients = [damaged, *(f"{n // 4 + 1:04}" for n in range(1, 40))]
    with pytest.raises(Refusal, match=cause):
        check(tmp_path, {"l.csv": table(slide=SLIDES, patient_id=patients, label=LABELS)})


def test_camelyon17s_own_sheet_is_split_by_patient(shared, tmp_path):
    sheet = shared / "data/field/stage_labels.csv"
    names = [row[0] for row in csv.reader(sheet.read_text().splitlines()) if row[0].endswith(".tif")]
    result = check(tmp_path, [sheet], "cohort.label_column=stage", slides=empty_slides(tmp_path, names))
    assert column(result, "patient_id") == {name[:-4]: name[:11] for name in names}


@pytest.mark.parametrize("repeats_the_slide", [False, True])
def test_names_that_spell_out_the_patient_give_it(tmp_path, repeats_the_slide):
    names = [f"Patient_{n // 4}_node_{n % 4}" for n in range(40)]
    ids = {"case_id": names} if repeats_the_slide else {}
    result = check(tmp_path, {"l.csv": table(slide=names, label=LABELS, **ids)})
    assert column(result, "patient_id") == {name: name[:9] for name in names}


@pytest.mark.parametrize("form", ["S24-{0}-A{1}", "P{0}_{1}_HE", "{0}{2}", "lung {0} scan{0}{1}", "{2}_case{0}"])
def test_names_that_may_share_a_patient_are_refused_with_settings_that_work(tmp_path, form):
    names = [form.format(n // 2, n % 2, "ab"[n % 2]) for n in range(40)]
    sheets = {"l.csv": table(slide=names, label=LABELS)}
    with pytest.raises(Refusal, match="form 20 such groups") as refusal:
        check(tmp_path, sheets)
    shared, apart = settings_in(refusal)
    assert len(set(column(check(tmp_path, sheets, shared), "patient_id").values())) == 20
    assert len(set(column(check(tmp_path, sheets, apart), "patient_id").values())) == 40


def test_the_sheets_own_ids_are_not_replaced_by_names_unasked(tmp_path):
    names = [f"case{n // 2}_{n % 2}" for n in range(40)]
    sheets = {"l.csv": table(slide=names, patient_id=SLIDES, label=LABELS)}
    with pytest.raises(Refusal, match=r"confirm it with --set cohort\.patient_column"):
        check(tmp_path, sheets)
    assert set(column(check(tmp_path, sheets, "cohort.patient_column=patient_id"), "patient_id").values()) == {*SLIDES}


def test_a_pattern_may_not_divide_a_patient_of_the_sheet(tmp_path):
    with pytest.raises(Refusal, match="gives s0 and s1 different patients"):
        check(tmp_path, {"l.csv": table(slide=SLIDES, patient=PEOPLE, label=LABELS)}, "cohort.patient_pattern=.+")


@pytest.mark.parametrize("form", ["S-{0:03}", "S2{1}-{0}", "tumor_{0}", "batch{1}_{0}_HE", "{0}", "case_{0}_HE"])
def test_years_and_batches_are_not_taken_for_patients(tmp_path, form):
    names = [form.format(n, n % 4) for n in range(40)]
    result = check(tmp_path, {"l.csv": table(slide=names, label=LABELS)})
    assert column(result, "patient_id") == {name: name for name in names}


def plan_with(folder, suffixes, outlined=(), setting="cohort.regions", unedited=()):
    slides = empty_slides(folder, [name + suffix for name, suffix in zip(SLIDES, suffixes, strict=True)])
    (folder / "regions").mkdir()
    for name in outlined:
        (folder / "regions" / f"{name}.geojson").write_text("{}")
    for name in unedited:
        (folder / "regions" / f"{name}.geojson").write_bytes(as_geojson(*np.zeros((2, 1, 1), bool), 28, True))
    sheet = write_sheet(folder / "l.csv", table(slide=SLIDES, patient=PEOPLE, label=LABELS))
    settings = load_settings(pairs=[f"{setting}={folder / 'regions'}"] if outlined else [])
    return prepare(Request("run", str(folder / "store"), settings, slides, str(sheet)), lambda _: None, dry=True).plan


@pytest.mark.parametrize(("in_a", "in_b", "refused"), [(20, 0, True), (4, 0, True), (20, 2, True), (20, 19, False)])
def test_regions_that_give_the_label_away_are_refused(tmp_path, in_a, in_b, refused):
    a, b = ([slide for slide, label in zip(SLIDES, LABELS, strict=True) if label == own] for own in "ab")
    given = tmp_path, [".svs"] * 40, a[:in_a] + b[:in_b]
    if refused:
        with pytest.raises(Refusal, match=f"drawn on {in_a} of the 20 a slides and {in_b} of the 20 b slides"):
            plan_with(*given)
    else:
        assert not plan_with(*given).warnings


@pytest.mark.parametrize("classes", ["a", "ab"])
def test_edited_masks_that_give_the_label_away_are_refused_among_unedited_ones(tmp_path, classes):
    edited = [slide for slide, label in zip(SLIDES[:8], LABELS, strict=False) if label in classes]
    given = tmp_path, [".svs"] * 40, edited, "cohort.masks", set(SLIDES) - set(edited)
    if classes == "a":
        with pytest.raises(Refusal, match="corrected on 4 of the 20 a slides and 0 of the 20 b slides"):
            plan_with(*given)
    else:
        assert [slide.slide_id for slide in plan_with(*given).slides if slide.mask_is_edited] == edited


def test_a_file_format_that_follows_the_class_is_pointed_out(tmp_path):
    (warning,) = plan_with(tmp_path, [".svs" if label == "a" else ".ndpi" for label in LABELS]).warnings
    assert "the file format .svs is found in 20 of the 20 a slides and 0 of the 20 b slides" in warning


def test_frozen_sections_that_follow_the_class_are_pointed_out(tmp_path):
    kinds = ["frozen" if label == "b" else "FFPE" for label in LABELS]
    result = check(tmp_path, {"l.csv": table(slide=SLIDES, patient=PEOPLE, label=LABELS, sample_type=kinds)})
    assert "a frozen section is found in 20 of the 20 b slides" in result["warnings"][0]


def test_a_resolution_that_follows_the_class_is_pointed_out():
    labels = dict(zip(SLIDES, LABELS, strict=True))
    by_class = [{"slide_id": s, "mpp": 0.25 if c == "a" else 0.5} for s, c in zip(SLIDES, LABELS, strict=True)]
    mixed = [{"slide_id": s, "mpp": (0.25, 0.5)[n % 2]} for n, s in enumerate(SLIDES)]
    assert "0.25 µm per pixel is found in 20 of the 20 a slides" in about_scanners(labels, by_class)[0]
    assert not about_scanners(labels, mixed)
