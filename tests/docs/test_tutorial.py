"""The tutorial, followed from an empty folder."""

from pathlib import Path

from cdnet.config.known_encoders import LAPTOP_ENCODER
from cdnet.operations import demo
from tests.docs.pages import ROOT, Page, commands
from tests.ops.commands import refusal, said
from tests.prediction.conftest import untrained

TUTORIAL = Page(ROOT / "docs/tutorial.md")
QUICKER = ("--set", "mil.epochs=2", "--set", "mil.folds=2", "--set", "predict.top_tiles=0")


def test_its_commands_make_the_files_that_it_names(tmp_path, monkeypatch):
    """There are fewer slides, and a small encoder stands in for the one that would be downloaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "PATIENTS", 10)
    stand_ins = {LAPTOP_ENCODER: untrained("vit@5x", tmp_path / "encoder")}
    for language, text in TUTORIAL.blocks:
        for _, name, *options in commands(language, text):
            if name != "view":  # It serves until it is stopped.
                said(name, *(stand_ins.get(word, word) for word in options), *QUICKER * (name == "run"))

    named = [span for span in TUTORIAL.spans if span.startswith(("results/", "predictions/"))]
    assert named and [name for name in named if not any(Path().glob(name))] == []
    assert Path("labels.csv").read_text().startswith(dict(TUTORIAL.blocks)["csv"])
    assert "already holds slides" in refusal("sample", "--out", ".")
