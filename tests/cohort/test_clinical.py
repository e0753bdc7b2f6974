"""Covariates and subgroups, and merging, dropping and filtering."""

import pytest

from cdnet.config.settings import load_settings
from cdnet.config.written import write_pair
from cdnet.errors import Refusal
from cdnet.planning.sheets import read_sheets
from tests.cohort.checking import check, column
from tests.cohort.reading import read, table

MSI = table(
    label=["MSS", "MSI-L", "MSI-H", "mss", "ND", "MSI-H"],
    project=["COAD", "COAD", "READ", "coad", "COAD", "STAD"],
    age=[49, "50.0", 71, "NA", 60, 80],
)


def test_clinical_values_are_joined_from_every_sheet_and_reach_unlabelled_slides(tmp_path):
    sheets = {
        "labels.csv": table(label=["A", "B", ""], ER=["+", "-", "NA"]),
        "clinical.csv": "patient;Age;stage\np00;61,50;II\np01;[Not Available];ii\np02;70.0;II\n",
    }
    found = read(
        tmp_path, sheets, "cohort.covariates=[age, ER]", "cohort.subgroups=[stage]", slides=["s00", "s01", "s02", "x"]
    )
    assert found.values("age") == ["61.5", None, "70", None]
    assert found.values("ER") == ["+", "-", None, None]
    assert found.values("stage") == ["II", "II", "II", None]


def test_sheets_that_disagree_on_a_clinical_value_are_refused(tmp_path):
    sheets = {"labels.csv": table(label="AB", age=[50, 60]), "clinical.csv": "patient,age\np00,50.0\np01,61\n"}
    with pytest.raises(Refusal, match=r"slide s01 two values for age: 60 on line 3 .* 61 on line 3"):
        read(tmp_path, sheets, "cohort.covariates=[age]")


@pytest.mark.parametrize(("setting", "text"), [("covariates", ">89"), ("subgroups", "90+"), ("covariates", "old")])
def test_a_stray_text_among_numbers_is_refused(tmp_path, setting, text):
    sheet = table(label="AB" * 4, age=[*range(60, 67), text])
    with pytest.raises(Refusal, match=r"'age' has .* on line 9 of .* not a number"):
        read(tmp_path, sheet, f"cohort.{setting}=[age]")
    found = read(tmp_path, sheet, f"cohort.{setting}=[age]", f"cohort.missing_labels={text}")
    assert found.values("age")[-2:] == ["66", None]


def test_a_few_numbers_among_texts_are_categories(tmp_path):
    found = read(tmp_path, table(label="ABAB", nodes=[0, "1.0", 1, "3+"]), "cohort.covariates=[nodes]")
    assert found.values("nodes") == ["0", "1", "1", "3+"]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("setting", ["covariates=[sex]", "subgroups=[sex]", "filters=[sex=F]"])
def test_a_column_that_no_sheet_has_is_refused(tmp_path, setting, training):
    with pytest.raises(Refusal, match=r"needs a column 'sex'.*The columns are: slide_id"):
        read(tmp_path, MSI, f"cohort.{setting}", training=training)


def test_a_sheet_may_serve_only_another_target(tmp_path):
    (slides := tmp_path / "a.csv").write_text(MSI)
    (patients := tmp_path / "b.csv").write_text("patient,KRAS\np00,1\n")
    arguments = [str(slides), str(patients)], load_settings(pairs=["cohort.label_column=project"]), True
    assert len(read_sheets(*arguments, other_targets=["KRAS"]).rows) == 7
    with pytest.raises(Refusal, match="adds nothing"):
        read_sheets(*arguments)


def test_filters_need_a_sheet(tmp_path):
    with pytest.raises(Refusal, match="filters needs a sheet"):
        read(tmp_path, {}, "cohort.filters=[age>5]", slides=["a"])


@pytest.mark.parametrize("name", ["Days", "status", "slide_id", "Patient ID"])
def test_a_covariate_may_not_give_the_answer_away(tmp_path, name):
    survival = ("task.kind=survival", "cohort.time_column=days", "cohort.event_column=status")
    with pytest.raises(Refusal, match="cannot be a covariate"):
        read(tmp_path, table(days=[1], status=[1]), *survival, f"cohort.covariates=[{name}]")


def test_labels_are_merged_and_dropped_with_counts_and_no_warning(tmp_path):
    found = read(tmp_path, MSI, "cohort.merge_labels=[MSS=stable, msi-l=stable]", "cohort.drop_labels=[nd]")
    assert found.labels == ["stable", "stable", "MSI-H", "stable", None, "MSI-H"]
    assert "MSI-L as stable (1 row)" in found.said and "leaves out 1 slide: 1 ND" in found.said
    assert not found.warnings


def test_another_hospitals_sheet_need_not_have_every_merged_label(tmp_path):
    pairs = ("cohort.merge_labels=[MSS=stable, MSI-L=stable]", "cohort.drop_labels=[ND]")
    assert read(tmp_path, table(label=["MSS", "MSI-H"]), *pairs, training=False).labels == ["stable", "MSI-H"]


@pytest.mark.parametrize(
    ("filters", "kept", "note"),
    [
        (["project=coad"], [0, 1, 3], "keeps 4 of 6 slides."),
        (["project == READ | STAD"], [2, 5], "keeps 2 of 6 slides."),
        (["age>=50", "project!=STAD"], [1, 2], "keeps 4 of 6 slides. Those left out include 1 with no value."),
        (["age!=50.00"], [0, 2, 5], "keeps 4 of 6"),
    ],
)
def test_filters_keep_the_slides_that_meet_them_all(tmp_path, filters, kept, note):
    found = read(tmp_path, MSI, write_pair("cohort.filters", filters), "cohort.drop_labels=[ND]")
    assert [number for number, label in enumerate(found.labels) if label] == kept
    assert note in found.said and not found.warnings
    assert not any(slide.clinical for slide in found.slides.values())


def test_filtered_rows_need_no_slide(tmp_path):
    pairs = ("cohort.filters=[project=COAD]", "cohort.missing_labels=NA")
    [warning] = read(tmp_path, MSI, *pairs, slides=["s00", "s01", "s03"]).warnings
    assert warning == "1 row of the sheet with no slide: s04"


def test_filtered_slides_are_in_no_split(tmp_path):
    (tmp_path / "l.csv").write_text(table(label="AB" * 10, age=range(40, 60)))
    result = check(tmp_path, [tmp_path / "l.csv"], "cohort.filters=[age>=48]")
    assert list(column(result, "split")) == [f"s{n:02}" for n in range(8, 20)] and not result["warnings"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("merge_labels=[MSI=high]", "names MSI, which is not a label"),
        ("merge_labels=[MSS=a, mss=b]", "both a and b"),
        ("drop_labels=[other]", "names other, which is not a label"),
        ("filters=[project!=LUAD]", "names LUAD, which the column 'project' does not have"),
        ("filters=[project>3]", "with a number, but it has none"),
        ("filters=[age>100]", "None of the 6 slides passes"),
    ],
)
def test_a_name_that_matches_nothing_is_refused(tmp_path, setting, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, MSI, f"cohort.{setting}", "cohort.missing_labels=ND")


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["cohort.filters=[LUAD]"], "not a condition"),
        (["cohort.filters=[stage>II]"], "needs one number"),
        (["cohort.merge_labels=[MSS]"], "not a label and its new name"),
        (["cohort.drop_labels=[0]", "task.kind=regression"], "are for classes"),
    ],
)
def test_settings_that_make_no_sense_are_refused(pairs, message):
    with pytest.raises(Refusal, match=message):
        load_settings(pairs=pairs)
