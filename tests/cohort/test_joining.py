"""Several sheets, GDC's files, and a split that patients cross."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.artifacts.lineage import Lineage, refuse_overlap
from cdnet.cohort.gdc import read_manifest
from cdnet.cohort.splits import Case
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.executors import local
from cdnet.graph.run import Run
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from tests.cohort.checking import check, column
from tests.support import by_slide, write_bags, write_sheet

MANIFEST = ("id", "filename", "md5", "size", "state")
TABLE = [(f"s{n}", f"p{n // 2}", "ab"[n // 2 % 2]) for n in range(24)]


def manifest(names):
    return [MANIFEST, *((f"id-{name}", f"{name}.UUID.svs", "0" * 32, 1, "released") for name in names)]


@pytest.fixture
def tcga(shared):
    return shared / "data/tcga"


def test_the_papers_split_is_refused_for_its_13_crossing_patients(tcga, tmp_path):
    sheets = [*sorted(tcga.glob("gdc_manifest*")), tcga / "TEST_ID.csv"]
    table = list(csv.DictReader((tcga / "tcga_lung_slides.csv").read_text().splitlines()))
    train, test = ({row["patient"] for row in table if row["paper_split"] == split} for split in ("train", "test"))
    with pytest.raises(Refusal, match=r"13 patients in more than one split.* 17 of the 215 test slides") as refusal:
        check(tmp_path, sheets)
    assert f"{sorted(train & test)[4]} and 8 more" in str(refusal.value)

    accepted = check(tmp_path, sheets, "split.allow_patient_overlap=true")
    assert set(accepted["crossing_patients"]) == train & test
    assert "13 patients" in accepted["warnings"][0]
    assert column(accepted, "label") == {row["file_name"].removesuffix(".svs"): row["label"] for row in table}
    assert accepted["counts"]["test"] == {"LUAD": 106, "LUSC": 109}

    clean = check(tmp_path, sheets, "split.by=patient")["cohort"]
    assert len({(row["patient_id"], row["split"]) for row in clean}) == 956


def test_a_real_clinical_export_labels_slides_by_patient(tcga, tmp_path):
    sheets = [*tcga.glob("gdc_manifest*LUSC.txt"), tcga / "clinical.tsv"]
    clinical = list(csv.DictReader(sheets[1].read_text().splitlines(), delimiter="\t"))
    for name in ("gender", "prior_malignancy"):
        truth = {row["case_submitter_id"]: row[name] for row in clinical}
        slides = [entry.filename.removesuffix(".svs") for entry in read_manifest(sheets[0])]
        expected = {slide: truth[slide[:12]] for slide in slides if truth[slide[:12]] not in ("'--", "not reported")}
        assert column(check(tmp_path, sheets, f"cohort.label_column={name}"), "label") == expected
    with pytest.raises(Refusal, match=r"two values for label: .* on line \d+ of .*clinical.tsv and .* on line \d+"):
        check(tmp_path, sheets, "cohort.label_column=treatment_type")


@pytest.mark.parametrize("labelled_by", ["manifest", "clinical", "sample sheet"])
def test_a_patients_label_stays_off_normal_and_frozen_slides(tmp_path, labelled_by):
    patients = {f"TCGA-0{n % 2}-000{n}": ("LUAD", "LUSC")[n % 2] for n in range(10)}
    slides = [f"{patient}-01Z-00-DX1" for patient in patients]
    normal, frozen = "TCGA-00-0000-11A-01-TS1", "TCGA-00-0000-01A-01-BSA-rescan"
    studies = {name: patients[name[:12]] for name in [*slides, normal, frozen]}
    if labelled_by == "manifest":
        pairs = []
        sheets = {f"{s}.txt": manifest(n for n in studies if studies[n] == s) for s in ("LUAD", "LUSC")}
    elif labelled_by == "clinical":
        pairs = ["cohort.label_column=project.project_id"]
        header = ("cases.case_id", "cases.submitter_id", "project.project_id")
        sheets = {"m.txt": manifest(studies), "clinical.csv": [header, *(("uuid", *row) for row in patients.items())]}
    else:
        pairs = ["cohort.label_column=Project ID"]
        rows = [(f"{name}.UUID.svs", study, name[:12]) for name, study in studies.items()]
        sheets = {"samples.csv": [("File Name", "Project ID", "Case ID"), *rows]}
    result = check(tmp_path, sheets, *pairs)
    assert column(result, "label") == {f"{name}.UUID": studies[name] for name in slides}
    assert [text.rpartition(" ")[2] for text in result["warnings"]] == [f"{normal}.UUID", f"{frozen}.UUID"]
    kept = column(check(tmp_path, sheets, *pairs, "cohort.keep_frozen=true"), "label")
    assert (f"{frozen}.UUID" in kept, f"{normal}.UUID" in kept) == (True, False)


def test_a_slide_table_and_a_patient_table_join(tmp_path):
    kinds = {"s0": "Solid Tissue Normal", "s2": "abnormal", "s4": "Fresh frozen"}
    slides = [("FILENAME", "PATIENT", "Sample Type"), *((f"{s}.h5", p, kinds.get(s, "")) for s, p, _ in TABLE)]
    patients = [("PATIENT", "label"), ("gone", "a"), *((p.upper(), label) for _, p, label in TABLE[::2])]
    result = check(tmp_path, {"slides.csv": slides, "clini.csv": patients})
    assert column(result, "label") == {s: label for s, _, label in TABLE if s not in ("s0", "s4")}
    assert "1 patient of the sheet with no slide: gone" in result["warnings"]


@given(st.permutations(TABLE), st.integers(1, 23), st.booleans())
def test_cutting_a_sheet_into_two_changes_nothing(table, cut, backwards):
    header = ("slide_id", "patient_id", "label")
    sheets = {"one.csv": [header, *table[:cut]], "two.csv": [header[::-1], *(row[::-1] for row in table[cut - 1 :])]}
    with tempfile.TemporaryDirectory() as folder:
        whole = check(Path(folder), {"all.csv": [header, *TABLE]})
        assert check(Path(folder), dict(sorted(sheets.items(), reverse=backwards))) == whole


@pytest.mark.parametrize(
    "listed",
    [
        [("s0",), ("s1",), ("s2",), ("s3",)],
        [("", "0"), *((n, f"s{n}.svs") for n in range(4))],
        [("0", "1"), *((f"s{n}", 7) for n in range(4))],
        [("", "x"), *((n + 1, f"s{n}") for n in range(4))],
        [("patient_id",), ("p0",), ("p1",)],
    ],
)
def test_a_file_called_test_lists_the_test_slides(tmp_path, listed):
    result = check(tmp_path, {"all.csv": [("slide", "patient", "label"), *TABLE], "myTestList.csv": listed})
    assert column(result, "split") == {s: "test" if p in ("p0", "p1") else "train" for s, p, _ in TABLE}
    assert "The file name myTestList.csv gives" in result["said"]
    assert not result["warnings"]


@pytest.mark.parametrize(("title", "last"), [("data_split", "train"), ("set", "external")])
def test_a_split_that_is_not_used_is_pointed_out(tmp_path, title, last):
    splits = ["test"] * 4 + ["Train"] * 18 + [last] * 2
    table = [("slide", "patient", "label", title), *((*row, split) for row, split in zip(TABLE, splits, strict=True))]
    (warning,) = check(tmp_path, {"l.csv": table})["warnings"]
    assert f"--set cohort.split_column={title}" in warning
    assert not check(tmp_path, {"l.csv": table}, "split.by=patient")["warnings"]


def test_a_second_table_in_a_workbook_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for title in ("First", "Corrected"):
        table = book.create_sheet(title)
        for row in (("slide", "patient", "label"), *TABLE):
            table.append(row)
    book.save(tmp_path / "l.xlsx")
    with pytest.raises(Refusal, match="look like label sheets: First, Corrected"):
        check(tmp_path, [tmp_path / "l.xlsx"])
    book.remove(book["First"])
    book.save(tmp_path / "l.xlsx")
    assert len(check(tmp_path, [tmp_path / "l.xlsx"])["cohort"]) == len(TABLE)


@pytest.mark.parametrize("by", ["patient_id", "slide_id"])
def test_a_patients_barcode_gives_the_site(tmp_path, by):
    codes = {f"TCGA-0{n % 3}-{n:04}": "ab"[n % 2] for n in range(12)}
    table = [("file", by, "label"), *((f"s{n}", code, label) for n, (code, label) in enumerate(codes.items()))]
    cohort = check(tmp_path, {"l.csv": table})["cohort"]
    assert {row["patient_id"]: row["site"] for row in cohort} == {code: code[5:7] for code in codes}


def test_repeated_rows_are_reported_by_line(tmp_path):
    result = check(tmp_path, {"l.csv": [("slide", "patient", "label"), *TABLE, ("S0.svs", "P0", "A")]})
    assert f"s0 (lines 2, 26 of {tmp_path / 'l.csv'})" in result["said"].replace("S0", "s0")


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"m.txt": manifest(["a"])}, "m.txt holds no labels"),
        ({"LUAD.txt": manifest(["a"]), "LUSC.txt": manifest(["a"])}, "LUAD on line 2 of .* and LUSC on line 2 of"),
        ({"c.csv": [("patient", "label"), ("p", "a")]}, "patients and no slides"),
        ({"c.csv": [("patient", "label"), ("p", "a")], "m.txt": manifest(["a"])}, "match none of the slides"),
        ({"a.csv": [("slide", "label"), ("a", "x")], "held.csv": [("slide",), ("a",)]}, "held.csv adds nothing"),
        ({"LUAD.txt": manifest(["a"]), "c.csv": [("patient", "stage"), ("a", "I")]}, "c.csv adds nothing.*stage"),
        ({"a.csv": [("slide",), ("a",)], "ids.csv": [("a",)]}, "ids.csv has no 'slide_id' column"),
    ],
)
def test_sheets_that_do_not_join_name_the_cause(tmp_path, sheets, message):
    with pytest.raises(Refusal, match=message):
        check(tmp_path, sheets)


def test_a_split_that_patients_cross_is_a_project_of_its_own(tmp_path):
    splits = {s: "test" if s in ("s0", "s2", "s3") else "train" for s, *_ in TABLE}
    sheet = write_sheet(
        tmp_path / "l.csv", [("slide", "patient", "label", "split"), *((*r, splits[r[0]]) for r in TABLE)]
    )
    features = write_bags(tmp_path / "f.parquet", {s: np.full((1, 2), n) for n, s in enumerate(splits)})

    def plan(*pairs, project=None):
        settings = load_settings(pairs=["mil.epochs=2", *pairs])
        inputs = {"labels": str(sheet), "features": str(features), "project": project}
        return prepare(Request("evaluate", str(tmp_path / "store"), settings, **inputs), lambda _: None).plan

    plan("split.by=patient", project="clean")
    with pytest.raises(Refusal, match="A project's split cannot change"):
        plan("split.allow_patient_overlap=true", project="clean")
    for _ in range(2):
        leaky = plan("split.allow_patient_overlap=true")
        assert [slide.case for slide in leaky.slides] == [
            Case(s, p, label, side=splits[s]) for s, p, label in sorted(TABLE)
        ]
    local.execute(run := Run(leaky, lambda _: None))
    assert {s: row["split"] for s, row in by_slide(run.result()["predictions"]).items()} == splits
    report = Path(run.result()["report"]).read_text()
    assert "puts 1 patient in more than one split" in report
    assert "No patient is in both" not in report
    refuse_overlap(leaky, Lineage.of(slide for slide in leaky.slides if slide.pretrains))
    with pytest.raises(Refusal, match="pre-trained on 1 held-out patient"):
        refuse_overlap(leaky, Lineage.of(slide for slide in leaky.slides if slide.slide_id == "s0"))
