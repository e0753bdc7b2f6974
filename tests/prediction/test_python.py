"""The Python interface, as its page shows it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cdnet
from cdnet.stages.demo import draw_cohort

PAGE = Path(__file__).parents[2] / "docs/python.md"


def test_the_pages_examples_run(tmp_path, monkeypatch, capsys):
    draw_cohort(tmp_path, patients=8)
    (tmp_path / "new").mkdir()
    shutil.copy(tmp_path / "slides/D01-1.svs", tmp_path / "new/a.svs")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(example, names)
    printed = capsys.readouterr().out
    assert "95% CI" in printed
    assert "missing.csv" in printed
    assert names["embedded"].json["work"]["embed"]["computed"] == 0
    assert names["new"].patients["patient_id"].to_pylist() == ["a"]
    assert cdnet.load_encoder("my-encoder").width == names["encoder"].width
    with pytest.raises(cdnet.Refusal, match="new or empty"):
        cdnet.save_encoder(names["encoder"], "my-encoder")
    with pytest.raises(AttributeError, match="has no report"):
        _ = names["new"].report


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slides": []}, cdnet.Refusal, "`slides` is empty"),
        ({"slides": "a.svs", "features": "b"}, cdnet.Refusal, "either slides or features"),
        ({"slides": "a.svs", "settings": {"predict": {"top_tile": 1}}}, cdnet.Refusal, "predict.top_tiles"),
        ({"slides": np.array(["a.svs", ""])}, cdnet.Refusal, "`slides` is empty"),
        ({"slides": "a.svs", "settings": {"predict.top_tiles": np.int64(65)}}, cdnet.Refusal, "top_tiles.*64"),
        ({"slides": "a.svs", "stor": "x"}, TypeError, "'stor'"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        cdnet.predict("model", **options)


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, cdnet; assert not {'numpy', 'pydantic', 'torch', 'pyarrow'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
