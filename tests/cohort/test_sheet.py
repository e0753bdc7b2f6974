import openpyxl
import pytest

from cdnet.cohort.combining import CombinedSheets, combine
from cdnet.cohort.joining import join, with_patients
from cdnet.cohort.sheet import Row, read_sheet
from cdnet.config.cohort import CohortSettings
from cdnet.config.settings import Settings
from cdnet.errors import Refusal

CLEAN = "slide_id,patient_id,label\n007,p1,LUAD\n7,p1,LUAD\n1e3,p2,LUSC\n"
EXPECTED = [Row("007", "LUAD", "p1"), Row("7", "LUAD", "p1"), Row("1e3", "LUSC", "p2")]
TCGA = "TCGA-49-4488-01Z-00-DX1"


def rows_in(path, **settings):
    settings = CohortSettings(**settings)
    return combine([read_sheet(path, settings)], Settings(cohort=settings)).rows


def match(slides, rows):
    return join(slides, CombinedSheets(rows, []))


@pytest.fixture
def read(tmp_path):
    def read(text, **settings):
        (tmp_path / "s.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return rows_in(tmp_path / "s.csv", **settings)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        "Lung cohort, March\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("slide_id,patient_id,label", "Slide ID,case_id,LABEL"),
        CLEAN.replace("slide_id,patient_id", "FILENAME,PATIENT"),
        CLEAN.replace("\n7,p1,LUAD", "\n7,p1\u200b,luad."),
        CLEAN.replace("\n", ",\n"),
        CLEAN + "slide_id,patient_id,label\n# the end\n",
    ],
)
def test_a_sheet_as_people_save_it_reads_like_a_clean_one(read, text):
    assert read(text) == EXPECTED


def test_a_workbook_is_read_from_the_sheet_that_has_the_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    table = book.create_sheet()
    for row in (["Title"], [], ["Slide", "Patient", "Label"], ["007", "p1", "LUAD"], [7, "p1", "LUAD"]):
        table.append(row)
    book.save(tmp_path / "s.xlsx")
    assert rows_in(tmp_path / "s.xlsx") == EXPECTED[:2]


def test_spellings_of_one_value_are_joined_whatever_their_order(read):
    lines = ["a,P1,Luad", "b,p1,LUAD", "c,p2,LUAD", "d,p3,1.0", "e,p4,1", "f,p5,NA"]
    for order in (lines, lines[::-1]):
        found = sorted((row.slide, row.patient, row.label) for row in read("slide,patient,label\n" + "\n".join(order)))
        assert [label for *_, label in found] == ["LUAD"] * 3 + ["1", "1", None]
        assert found[0][1] == found[1][1] == "P1"


def test_a_column_with_a_vague_name_is_a_split_only_if_its_values_say_so(read):
    assert [row.split for row in read("slide,label,Set\na,x,train\nb,y,Test\n")] == ["train", "Test"]
    assert [row.split for row in read("slide,label,Set\na,x,TCGA\nb,y,test\n")] == [None, None]


def test_another_label_column_and_a_decimal_comma(read):
    assert read("slide;Sub type;mpp\na;x;0,25\n", label_column="sub_type") == [Row("a", "x", mpp=0.25)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("slide_id,label\n", "no rows"),
        ("slide_id,label,Patient UID\na,x,p\n", "Patient UID.*patient_column"),
        ("slide_id,diagnosis\na,b\n", "no 'label' column.*slide_id, diagnosis.*label_column"),
        ("slide_id,label,Label\na,b,c\n", "two columns"),
        ("slide_id,label\na,b,c\n", "Line 2.*more values"),
        ('slide_id,label\na,"b\nc,d\n', "quotation"),
        ("slide_id,label\na,#REF!\n", "Line 2.*#REF!"),
        ("slide_id,label,mpp\na,b,40x\n", "Line 2.*an mpp of '40x'"),
        (b"\xd0\xcf\x11\xe0\x81\x8d", "not UTF-8"),
    ],
)
def test_a_sheet_that_cannot_be_trusted_names_the_cause(read, text, message):
    with pytest.raises(Refusal, match=message):
        read(text)


def test_rows_find_their_slides_and_both_leftovers_are_listed():
    slides = ["a.1", "a.2", "B", "007", "7", f"{TCGA}.UUID-1", f"{TCGA}0.UUID-2", "alone"]
    names = ["a.1.svs", "a.2", "C:\\scans\\b.SVS", "007", "7", TCGA.lower(), f"{TCGA}0", "gone"]
    found = match(slides, [Row(name, name) for name in names])
    assert {slide: row.label for slide, row in found.rows.items()} == dict(zip(slides[:-1], names, strict=False))
    assert (found.slides_without_row, found.rows_without_slide) == (["alone"], [Row("gone", "gone")])


def test_a_barcode_must_not_pick_between_scans():
    with pytest.raises(Refusal, match="matches several slides"):
        match([f"{TCGA}.one", f"{TCGA}.two"], [Row(TCGA, "x")])
    assert match([f"{TCGA}.one", "b"], [Row(f"{TCGA}.two.svs", "x"), Row("b", "y")]).slides_without_row == [
        f"{TCGA}.one"
    ]


def test_a_conflict_names_the_slide_and_both_values():
    assert len(match(["a"], [Row("a", "x"), Row("a.svs", "x")]).rows) == 1
    with pytest.raises(Refusal, match=r"slide a two values for label: x on line 2 and y on line 9"):
        match(["a"], [Row("a", "x", line=2), Row("a.svs", "y", line=9)])


def test_patients_come_from_the_sheet_then_the_barcode():
    rows = with_patients({TCGA: Row(TCGA, "x"), "b": Row("b", "y")})
    assert (rows[TCGA].patient, rows[TCGA].site, rows["b"].patient) == ("TCGA-49-4488", "49", None)
    with pytest.raises(Refusal, match="slide b no patient"):
        with_patients({"a": Row("a", "x", "p"), "b": Row("b", "y")})
    with pytest.raises(Refusal, match="one patient by their barcodes"):
        with_patients({TCGA: Row(TCGA, "x", "p"), f"{TCGA}0": Row("", "x", "q")})


def test_the_real_tcga_sheet_matches_the_real_file_names(shared):
    manifests = sorted((shared / "data/tcga").glob("gdc_manifest*"))
    files = [line.split("\t")[1] for path in manifests for line in path.read_text().splitlines()[1:]]
    sheet = rows_in(shared / "data/tcga/tcga_lung_slides.csv")
    rows = match([name.removesuffix(".svs") for name in files], sheet).rows.values()
    assert (len(rows), len({row.patient for row in rows}), len({row.site for row in rows})) == (1053, 956, 68)
