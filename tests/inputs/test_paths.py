"""Names with spaces, accents in both Unicode forms, and whatever a shell, a URL, a glob or a template would expand."""

import json
import shutil
import tempfile
import unicodedata
from pathlib import Path

from typer.testing import CliRunner

from cdnet.cli.main import app
from cdnet.operations.demo import draw_cohort
from tests.support import by_slide, read_sheet, write_sheet

ODD = "é e\u0301 [1] #2 %41 %s 'q' \"d\" $HOME {a} {{$}} ;&*?,+=(x):`x`<b> 肺"
SETTINGS = """
pretrain: {encoder: cdnet, max_steps: 1, batch_size: 4, view_px: 48}
mil: {epochs: 1}
split: {test_fraction: 0.4}
"""
EVERYWHERE = {"type": "Polygon", "coordinates": [[[0, 0], [1e5, 0], [1e5, 1e5], [0, 1e5], [0, 0]]]}


def cdnet(*arguments):
    common = ["--store", f"store {ODD}", "--preset", "tiny", "--config", f"{ODD}.yaml", "--json"]
    return json.loads(CliRunner().invoke(app, [*arguments, *common], catch_exceptions=False).stdout)


def test_any_name_will_do_from_slides_to_predictions_and_back(tmp_path, monkeypatch):
    (home := tmp_path / ODD).mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("TMPDIR", str(home))
    monkeypatch.setattr(tempfile, "tempdir", None)
    draw_cohort(home / "drawn", patients=10)
    slides, sheet, regions, ids = Path("drawn/slides").rename(f"[s] {ODD}"), f"{ODD}.csv", Path(f"[r] {ODD}"), set()
    header, *table = read_sheet(home / "drawn/labels.csv")
    for n, row in enumerate(table):
        ids.add(name := "#-= ["[n % 5] + row[0] + ODD)
        (slides / f"{row[0]}.svs").rename(slides / f"{name}.svs")
        row[0] = unicodedata.normalize(("NFC", "NFD")[n % 2], name) + ".svs" * (n % 3 == 0)
    write_sheet(Path(sheet), [header, *table])
    regions.mkdir()
    (regions / f"{name}.geojson").write_text(json.dumps(EVERYWHERE))
    Path(f"{ODD}.yaml").write_text(SETTINGS)

    inputs = ("--slides", str(slides), "--labels", sheet, "--set", f"cohort.regions={regions}")
    encoder = shutil.copytree(cdnet("pretrain", *inputs)["encoder"], f"encoder {ODD}")
    features = cdnet("embed", *inputs, "--encoder", encoder)["feature_set"]
    trained = cdnet("evaluate", "--features", features, "--labels", sheet)
    assert by_slide(trained["predictions"]).keys() == ids

    out = cdnet("export", "--features", features, "--labels", sheet, "--format", "clam", "--out", f"clam {ODD}")["out"]
    again = cdnet("cohort", "--labels", f"{out}/dataset.csv", "--slides", str(slides))
    assert ({row["slide_id"] for row in again["cohort"]}, again["warnings"]) == (ids, [])
    one = str(slides / f"{name}.svs")
    predicted = cdnet("predict", "--model", trained["model"], "--slides", one, "--out", f"out {ODD}")
    assert by_slide(predicted["predictions"]).keys() == {name}
    assert any(Path(f"out {ODD}").rglob("*.geojson"))
