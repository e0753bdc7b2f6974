"""The files in which other tools keep a split."""

import pytest

from cdnet.cohort.text import parse_split
from cdnet.errors import Refusal
from tests.cohort.reading import read, table

LABELS = table(label="ABABA")
CLAM = ",train,val,test\n0,s00,s02,s03\n1,s01,,\n"
BOOL = ",train,val,test\ns00,True,False,False\ns01,True,False,False\ns02,False,True,False\ns03,False,False,True\n"
LONG = "id,split\ns00,train\ns01,train\ns02,val\ns03,test\n"


@pytest.mark.parametrize(
    "text",
    [
        CLAM,
        CLAM.replace("s0", "p0"),
        "Fold 0\n\n" + CLAM.replace(",", ";"),
        "Training,Validation,Test\ns00.svs,s02.svs,s03.svs\ns01.svs,NA,NA\n",
        CLAM.replace("test", "test,Remarks"),
        BOOL,
        "".join(",".join(reversed(line.split(","))) + "\n" for line in BOOL.splitlines()),
        "slide_id" + BOOL.replace("True", "1").replace("False", "0") + "s04,0,0,0\n",
        LONG,
        LONG.replace("s0", "p0"),
        LONG.replace("id", "slide_id"),
        LONG.replace("id", "case_id").replace("s0", "p0"),
    ],
)
def test_a_split_file_gives_the_split_and_leaves_out_what_it_does_not_list(tmp_path, text):
    found = read(tmp_path, {"labels.csv": LABELS, "splits_0.csv": text})
    splits = {name: parse_split(row.split) for name, row in found.rows.items() if row.label}
    assert splits == {"s00": "train", "s01": "train", "s02": "val", "s03": "test"}
    assert found.warnings == ["1 labelled slide with no split in splits_0.csv, left out of training and testing: s04"]


def test_a_split_file_that_is_not_used_leaves_nothing_out(tmp_path):
    assert all(read(tmp_path, {"labels.csv": LABELS, "splits_0.csv": CLAM}, "split.by=patient").labels)


def test_one_of_several_folds_can_be_chosen(tmp_path):
    sheets = {"labels.csv": LABELS, "folds.csv": "id,fold_0,fold_1\ns00,train,test\ns01,test,train\n"}
    rows = read(tmp_path, sheets, "cohort.split_column=fold_1").rows
    assert (rows["s00"].split, rows["s01"].split) == ("test", "train")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["fold,id,split\n0,s00,train\n1,s00,test\n"], "several folds"),
        (["id,fold_0,fold_1\ns00,train,test\n"], "several folds"),
        (["slide_id,fold\ns00,0\ns01,1\n"], "several folds"),
        (["train_0,test_0,train_1,test_1\ns00,s01,s01,s00\n"], "several folds"),
        ([CLAM, CLAM.replace("val,test", "test,val")], "If they are folds, give one to each run"),
        ([",train,val\n0,s00,s01\n"], "lists no test set"),
        (["id,split\ns00,\n"], "gives no split"),
        ([CLAM.replace("s0", "other")], "lists none of the labelled slides"),
        ([CLAM.replace("s01", "s03")], "two values for split"),
    ],
)
def test_a_file_without_one_clear_split_is_refused(tmp_path, files, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, {"labels.csv": LABELS} | {f"splits_{n}.csv": text for n, text in enumerate(files)})
