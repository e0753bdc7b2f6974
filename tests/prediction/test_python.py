"""The Python interface. tests/docs runs its page."""

import subprocess
import sys

import numpy as np
import pytest

import cdnet


def test_a_result_says_what_it_lacks_and_an_encoder_overwrites_nothing(study, tmp_path):
    new = cdnet.predict(study.model, features=study.feature_set, store=tmp_path, settings={"predict.heatmaps": False})
    assert new.patients["patient_id"].to_pylist()[:2] == ["s00", "s01"]
    with pytest.raises(AttributeError, match="has no report"):
        _ = new.report
    with pytest.raises(cdnet.Refusal, match="new or empty"):
        cdnet.save_encoder(cdnet.load_encoder(study.model), tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slides": []}, cdnet.Refusal, "`slides` .* is empty"),
        ({}, cdnet.Refusal, "either slides .* or features"),
        ({"slides": "a.svs", "settings": {"predict": {"top_tile": 1}}}, cdnet.Refusal, "predict.top_tiles"),
        ({"slides": np.array(["a.svs", ""])}, cdnet.Refusal, "`slides` .* is empty"),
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
