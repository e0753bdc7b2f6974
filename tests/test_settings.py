import subprocess
import sys

import pytest

from cdnet.config.settings import PRESETS, as_yaml, load_settings
from cdnet.config.written import write_pair
from cdnet.errors import Refusal


def test_the_default_preset_is_the_papers():
    settings = load_settings()
    assert (settings.mil.epochs, settings.mil.lr, settings.mil.weight_decay) == (40, 2e-4, 0.05)
    assert (settings.pretrain.epochs, settings.pretrain.size) == (100, "small")
    assert load_settings("camelyon16").pretrain.size == "medium"


@pytest.mark.parametrize("preset", PRESETS)
def test_printed_settings_read_back(preset, tmp_path):
    (tmp_path / "c.yaml").write_text(as_yaml(load_settings(preset)))
    assert load_settings("tiny", tmp_path / "c.yaml") == load_settings(preset)


def test_pairs_beat_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "c.yaml").write_text("\ufeffsplit:\nmil:\r\n  epochs: 3\n  lr: 1e-4\n  positive_class: no\n")
    mil = load_settings("tiny", tmp_path / "c.yaml", ["mil.epochs = 7"]).mil
    assert (mil.epochs, mil.lr, mil.positive_class) == (7, 1e-4, "no")
    assert mil.weight_decay == load_settings("tiny").mil.weight_decay


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["mil.epoch=3"], "Did you mean mil.epochs"),
        (["mil.epochs=0"], "mil.epochs cannot be '0'"),
        (["mil.lr=nan"], "mil.lr"),
        (["mil.epochs"], "key=value"),
        (["mil=3"], "no setting 'mil'"),
        (["split.by=slide"], "'patient', 'site' or 'sheet'"),
        (["split.by=sheet", "split.outer_folds=3"], "cannot be combined"),
    ],
)
def test_bad_settings_are_named(pairs, message):
    with pytest.raises(Refusal, match=message):
        load_settings(pairs=pairs)


@pytest.mark.parametrize("text", ["[2024] régions #1", "{a}: b", "None", "'a'", "no", "007", "a'b\"c\\", "🔬 50%"])
def test_any_text_can_be_set_and_is_printed_so_that_it_reads_back(text, tmp_path):
    settings = load_settings(pairs=[write_pair("cohort.regions", text)])
    (tmp_path / "c.yaml").write_text(as_yaml(settings), "utf-16")  # as PowerShell's > saves it
    assert settings.cohort.regions == text and load_settings(config=tmp_path / "c.yaml") == settings


def test_a_section_may_be_written_twice(tmp_path):
    (tmp_path / "c.yaml").write_text("mil:\n  epochs: 3\nsplit.seed: 2\nMIL:\n  lr: 0.5\n")
    settings = load_settings("tiny", tmp_path / "c.yaml", ["split={by: site}"])
    assert (settings.mil.epochs, settings.mil.lr, settings.split.seed, settings.split.by) == (3, 0.5, 2, "site")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mil:\n  epochs: 3\n  epochs: 4", "mil.epochs twice: 3 on line 2 and 4 on line 3"),
        ("mil:\n\tepochs: 3", r"not valid YAML.*'\\t'.*line 2"),
        ("mil:\n  epochs: [3, 4]", "Line 2 .* several values"),
        ("mil: &again\n  epochs: *again", "several values"),
        ("epochs = 3", "must hold sections"),
        pytest.param("[" * 400 + "]" * 400, "must hold sections|not valid YAML", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(Refusal, match=message):
        load_settings(config=tmp_path / "c.yaml")


def test_a_choice_ignores_case_and_other_text_keeps_it():
    settings = load_settings(pairs=["split.by=SITE", "mil.outputs=One", "mil.positive_class=Tumour"])
    assert (settings.split.by, settings.mil.outputs, settings.mil.positive_class) == ("site", "one", "Tumour")


def test_every_setting_is_described():
    for _, section in load_settings():
        assert all(field.description for field in type(section).model_fields.values())


def test_planning_imports_nothing_heavy():
    modules = "sys, cdnet.cli.summary, cdnet.operations.garbage, cdnet.pipelines.tcga_lung"
    code = f"import {modules}; print({{'torch', 'matplotlib'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
