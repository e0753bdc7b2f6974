"""Missing values, encodings, the positive class, and a patient's label."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.cohort.classes import positive_by_name
from cdnet.errors import Refusal
from cdnet.tasks.classification import Classification
from cdnet.tasks.predictions import Predictions
from tests.cohort.checking import check, column
from tests.ops.commands import refusal, result, said
from tests.support import rows, write_bags, write_sheet

HEADER = ("slide_id", "patient_id", "label")
MISSING = ["[Not Available]", "[Discrepancy]", "Not Performed", "Performed but Not Available", "not_reported"]
MISSING += ["Unknown", "N.A.", "n/a", "#N/A", "NaN", "missing", "pending", ".", "?", "-", "'--", "\u2013"]


def sheet(labels, each=6):
    return [HEADER, *((f"s{n}", f"p{n}", labels[n % len(labels)]) for n in range(each * len(labels)))]


def classes_in(folder, labels, *pairs):
    return set(column(check(folder, {"l.csv": sheet(labels)}, *pairs), "label").values())


def test_no_way_of_writing_missing_is_a_class(tmp_path):
    assert classes_in(tmp_path, ["a", "b", *MISSING]) == {"a", "b"}


@pytest.mark.parametrize(
    "labels",
    [
        ["-", "+"],
        ["\u2212", "1+", "2+"],
        ["(-)", "(+)"],
        ["none", "mild", "severe"],
        ["None", "tumour"],
        ["[0-10]", "[10-50]"],
        ["positive", "negative", "equivocal"],
    ],
)
def test_a_class_that_looks_like_a_missing_value_is_kept(tmp_path, labels):
    assert classes_in(tmp_path, [*labels, "NA"]) == set(labels)


def test_a_minus_is_a_class_if_another_sheet_has_the_plus(tmp_path):
    header, *table = sheet(["-", "+"])
    found = check(tmp_path, {"a.csv": [header, *table[::2]], "b.csv": [header, *table[1::2]]})
    assert (len(found["cohort"]), found["positive_class"]) == (12, "+")


@pytest.mark.parametrize("labels", [["0", "1+", "-"], ["MUT", "WT", "None"], ["pos", "neg", "ND"]])
def test_a_label_that_may_be_either_is_refused_until_the_setting_decides(tmp_path, labels):
    with pytest.raises(Refusal, match=r"class or a missing value.*cohort\.missing_labels"):
        classes_in(tmp_path, labels)
    assert classes_in(tmp_path, labels, f"cohort.missing_labels={labels[2]},NA") == set(labels[:2])
    assert classes_in(tmp_path, labels, "cohort.missing_labels=NA") == set(labels)


def test_real_clinical_tables_have_two_classes(shared, tmp_path):
    sheets = [shared / "data/field/TCGA-BRCA-DX_CLINI.xlsx", shared / "data/field/TCGA-BRCA-DX_SLIDE.csv"]
    found = check(tmp_path, sheets, "cohort.label_column=ERStatus")
    assert (set(column(found, "label").values()), found["positive_class"]) == ({"Positive", "Negative"}, "Positive")


@given(st.text("abéüµ°", min_size=1, max_size=2), st.sampled_from(["cp1252", "utf-8", "utf-8-sig", "utf-16"]))
def test_each_of_excels_saves_gives_the_same_labels(word, encoding):
    labels = [f"x{word}x", "other"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "l.txt")
        path.write_bytes("\r\n".join(map("\t".join, sheet(labels))).encode(encoding))
        assert set(column(check(Path(folder), [path]), "label").values()) == set(labels)


@pytest.mark.parametrize(
    "pair",
    [
        "MUT|WT",
        "mutant|EGFR wild-type",
        "MSI-H|MSS",
        "MSI-H|MSS/MSI-L",
        "MSIH|nonMSIH",
        "ER+|ER-",
        "HER2 positive|HER2 negative",
        "high|low",
        "1|0",
        "Yes|No",
        "1:Recurred/Progressed|0:DiseaseFree",
        "tumor_tissue|normal_tissue",
        "Metastasis|no tumour",
        "methylated|unmethylated",
        "triple negative|non triple negative",
    ],
)
def test_the_positive_class_follows_from_the_names_in_either_order(pair):
    classes = pair.split("|")
    assert (positive_by_name(classes), positive_by_name(classes[::-1])) == (0, 1)


@pytest.mark.parametrize("pair", ["LUAD|LUSC", "1|2", "+|++", "luminal|triple negative", "normal|benign", "a|b"])
def test_subtypes_have_no_positive_class(pair):
    classes = pair.split("|")
    assert positive_by_name(classes) is positive_by_name(classes[::-1]) is None


def bags(labels, classes, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(4 * classes.index(label), 1, (2, 3)) for name, label in labels.items()}


def evaluation(folder, classes):
    table = sheet(classes, each=15)
    features = write_bags(folder / "f.parquet", bags({slide: label for slide, _, label in table[1:]}, classes))
    inputs = "--features", features, "--labels", write_sheet(folder / "l.csv", table), "--store", folder / "store"
    return "evaluate", *inputs, "--set=mil.classifier=mean_pooling", "--set=mil.folds=2"


def predict_one_patient(folder, model, classes, labels):
    """The result, and the patient's row."""
    slides = {f"node{n}": label for n, label in enumerate(labels)}
    features = write_bags(folder / "new.parquet", bags(slides, classes, seed=1))
    new = write_sheet(folder / "new.csv", [HEADER, *((slide, "Q", label) for slide, label in slides.items())])
    found = result("predict", "--model", model, "--features", features, "--labels", new, "--store", folder / "store")
    (patient,) = rows(found["patient_predictions"])
    return found, patient


def test_every_output_names_the_positive_class_and_an_outvoted_slide_flags_its_patient(tmp_path):
    command = evaluation(tmp_path, classes := ["MUT", "WT"])
    found = result(*command)
    assert found["positive_class"] == "MUT"
    assert "Positive     MUT" in said(*command)
    assert "Sensitivity for MUT" in Path(found["report"]).read_text()
    assert "The positive class is MUT" in Path(found["model"], "MODEL_CARD.md").read_text()

    predicted, patient = predict_one_patient(tmp_path, found["model"], classes, ["MUT", "WT", "WT", "WT"])
    assert predicted["positive_class"] == "MUT"
    assert predicted["metrics"]["sensitivity"] == predicted["recall"]["MUT"]
    assert patient["predicted"] == "WT" and "node0: predicted MUT" in patient["reason"]


def test_subtypes_get_a_recall_each_and_no_sensitivity(tmp_path):
    found = result(*evaluation(tmp_path, ["LUAD", "LUSC"]))
    assert found["positive_class"] is None
    assert found["metrics"]["sensitivity"]["value"] is found["patient_metrics"]["specificity"]["value"] is None
    assert {name: figure["value"] for name, figure in found["recall"].items()} == {"LUAD": 1, "LUSC": 1}
    assert "Sensitivity" not in Path(found["report"]).read_text()


def test_one_positive_node_makes_the_patient_positive(tmp_path):
    model = result(*evaluation(tmp_path, classes := ["normal", "tumor"]))["model"]
    _, patient = predict_one_patient(tmp_path, model, classes, ["normal"] * 4 + ["tumor"])
    assert (patient["label"], patient["predicted"]) == ("tumor", "tumor")


@given(st.integers(0, 999), st.sampled_from([["normal", "tumor"], ["itc", "macro", "negative"]]), st.integers(1, 5))
def test_a_patient_is_clear_only_if_every_slide_is(seed, classes, slides):
    task = Classification(classes)
    scores = np.random.default_rng(seed).dirichlet(np.ones(len(classes)), slides)
    [patient] = task.decide(task.for_patient(Predictions.of(scores)))
    assert (patient == task.clear) == all(scores.argmax(1) == task.clear)


@pytest.mark.parametrize(
    "line",
    [
        "evaluate --labels l.csv --features a --features=b",
        "run --slides s --labels l.csv --encoder a --encoder b",
        "schedule create lung --cron a --cron b",
    ],
)
def test_an_option_with_two_values_is_refused(line):
    assert "takes one value, but is given as a and as b" in refusal(*line.split())


def test_an_option_may_repeat_its_value():
    assert said("settings", "--preset", "tiny", "--preset", "tiny") == said("settings", "--preset", "tiny")
