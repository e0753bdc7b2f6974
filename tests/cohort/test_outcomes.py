"""Labels that are numbers or survival outcomes, and labels that only look like classes."""

import shlex

import pytest

from cdnet.config.settings import as_yaml, load_settings
from cdnet.errors import Refusal
from cdnet.planning.sheets import label_column_for
from pipelines.submission import _as_pairs
from tests.cohort.reading import read, table

REGRESSION = "task.kind=regression"
SURVIVAL = ("task.kind=survival", "cohort.time_column=days", "cohort.event_column=status")


@pytest.mark.parametrize(
    ("texts", "labels"),
    [
        (["-1", "1", "1.0", "0", "-0.0", "10", "1e-3"], ["-1", "1", "1", "0", "0", "10", "0.001"]),
        (["0,5", "1,234", "\u22122,25", ",5"], ["0.5", "1.234", "-2.25", "0.5"]),
        (["45%", "7.5 %", "0", "60"], ["45", "7.5", "0", "60"]),
        (["1,234.5", "1 234", "1,234,567", "1.234,5"], ["1234.5", "1234", "1234567", "1234.5"]),
        (["1.234", "2.5", "412"], ["1.234", "2.5", "412"]),
        (["NA", "", "-", "[Not Available]", "3"], [None, None, None, None, "3"]),
    ],
)
def test_numbers_are_read_as_they_were_meant(tmp_path, texts, labels):
    assert read(tmp_path, table(label=texts), REGRESSION).labels == labels


@pytest.mark.parametrize(
    ("other", "text", "problem"),
    [
        ("7", "1,234", "may mean 1234 or 1.234"),
        ("0,5", "1.234", "may mean 1234 or 1.234"),
        ("412", "1.234", "may mean 1234 or 1.234"),
        ("45%", "0.45", "may be a fraction"),
        *(("7", text, "is not a number") for text in ("<5", "5-10", "inf", "1e999", "1_0", "ND", "2024-01-02")),
    ],
)
def test_a_doubtful_number_is_refused_with_its_line(tmp_path, other, text, problem):
    with pytest.raises(Refusal, match=f"'{text}' on line 3 of .*{problem}"):
        read(tmp_path, table(label=[other, text]), REGRESSION)


def test_a_code_for_a_missing_number_can_be_named(tmp_path):
    sheet = table(label=["-999.0", "NA", "ND", "999"])
    assert read(tmp_path, sheet, REGRESSION, "cohort.missing_labels=-999,ND").labels == [None, None, None, "999"]


@pytest.mark.parametrize(
    "events",
    ["1 0", "1.0 0.0", "TRUE FALSE", "yes No", "Dead Alive", "1:DECEASED 0:LIVING", "Recurred/Progressed DiseaseFree"],
)
def test_events_are_read_as_users_write_them(tmp_path, events):
    assert read(tmp_path, table(days=["412.0", "0"], status=events.split()), *SURVIVAL).labels == ["412", "0+"]


@pytest.mark.parametrize(
    ("title", "event", "censored"),
    [("status", "2", "1"), ("censorship", "0", "1"), ("is_alive", "no", "yes"), ("status", "DOD", "NED")],
)
def test_doubtful_events_are_refused_until_they_are_named(tmp_path, title, event, censored):
    sheet = table(days=[5, 9], **{title: [event, censored]})
    pairs = (*SURVIVAL, f"cohort.event_column={title}")
    with pytest.raises(Refusal, match=r"cohort.event_values"):
        read(tmp_path, sheet, *pairs)
    assert read(tmp_path, sheet, *pairs, f"cohort.event_values=[{event}]").labels == ["5", "9+"]
    with pytest.raises(Refusal, match="lists 7, which the column"):
        read(tmp_path, sheet, *pairs, "cohort.event_values=[7]")


@pytest.mark.parametrize("date", ["2021-03-04", "04/03/2021", "4.3.21", "2021-03-04 00:00:00", "4-Mar-21"])
def test_a_date_is_not_a_time(tmp_path, date):
    with pytest.raises(Refusal, match=r"date .* on line 2 .* length of time"):
        read(tmp_path, table(days=[date], status=[1]), *SURVIVAL)


def test_rows_without_a_whole_outcome_are_counted_and_unlabelled(tmp_path):
    found = read(tmp_path, table(days=[5, "", -3, 7, "NA"], status=[1, 1, 0, "", 0]), *SURVIVAL)
    assert found.labels == ["5", None, None, None, None]
    for text in (
        "2 rows with an event status but no time: s01, s04",
        "1 row with a negative time",
        "no event status: s03",
    ):
        assert text in found.said
    assert found.warnings[0].startswith("4 slides with no label")


def test_times_that_only_the_dead_have_are_refused(tmp_path):
    sheet = table(days=[30, 40, *["--"] * 6], status=["Dead"] * 2 + ["Alive"] * 6)
    with pytest.raises(Refusal, match="no time in 6 of the 6 rows that are censored"):
        read(tmp_path, sheet, *SURVIVAL)


def test_a_patient_has_one_outcome(tmp_path):
    with pytest.raises(Refusal, match=r"Patient p has two outcomes: an event at 5 .* censoring at 5"):
        read(tmp_path, "slide_id,patient_id,days,status\na,p,5,1\nb,p,5,0\n", *SURVIVAL)


def test_outcomes_come_from_a_table_of_patients(tmp_path):
    sheets = {"slides.csv": table(status=["scanned"] * 2), "clinical.csv": "patient,days,status\np00,5,1\np01,6,0\n"}
    assert read(tmp_path, sheets, *SURVIVAL).labels == ["5", "6+"]


def test_only_training_needs_the_outcome_columns(tmp_path):
    sheet = table(label=["A", "B"], status=[1, 0])
    assert read(tmp_path, sheet, *SURVIVAL, training=False).labels == [None, None]
    assert label_column_for("days", [str(tmp_path / "labels.csv")], load_settings(pairs=SURVIVAL).cohort) == "days"
    with pytest.raises(Refusal, match=r"no 'days' column.*cohort.time_column=NAME"):
        read(tmp_path, sheet, *SURVIVAL)


@pytest.mark.parametrize("labels", [range(40, 52), [0.1, 0.25, 0.7], range(10, 80, 10), [*range(60, 70), ">89"]])
def test_measurements_are_classes_only_on_request(tmp_path, labels):
    with pytest.raises(Refusal, match=r"task.kind=regression.*task.kind=ordinal.*task.kind=survival"):
        read(tmp_path, table(label=labels))
    found = read(tmp_path, table(label=labels), "task.kind=classification")
    assert found.labels == list(map(str, labels)) and not found.warnings


@pytest.mark.parametrize("labels", [[0, 1], [-1, 1], range(6), [8070, 8140, 8041], ["dead tissue", "tumour"]])
def test_a_few_codes_stay_classes(tmp_path, labels):
    assert read(tmp_path, table(label=labels)).labels == list(map(str, labels))


@pytest.mark.parametrize(
    ("title", "labels"), [("label", ["Alive", "Dead"]), ("label", ["0:LIVING", "1:DECEASED"]), ("os_event", [0, 1])]
)
def test_a_vital_status_is_refused_or_warned_of(tmp_path, title, labels):
    sheet, column = table(**{title: labels}), f"cohort.label_column={title}"
    with pytest.raises(Refusal, match=f"task.kind=survival.*cohort.event_column={title}"):
        read(tmp_path, sheet, column)
    [warning] = read(tmp_path, sheet, column, "task.kind=classification").warnings
    assert "followed up" in warning


@pytest.mark.parametrize("pairs", [[], ["task.kind=classification"]])
def test_only_the_users_own_choice_of_task_reaches_a_saved_file_and_a_cluster(tmp_path, pairs):
    (tmp_path / "c.yaml").write_text(as_yaml(load_settings("tiny", pairs=pairs)))
    sent = _as_pairs(load_settings("tiny", tmp_path / "c.yaml"), "tiny", tmp_path / "c.yaml", [])
    assert ("kind" in load_settings("tiny", pairs=shlex.split(sent)).task.model_fields_set) == bool(pairs)
