"""How the pretrain task decides between starting a TrainJob and training in place."""

import json
from dataclasses import asdict

import pytest

from cdnet.cluster import trainjob
from cdnet.errors import Refusal

LAYOUT = trainjob.JobLayout("cdnet:1", nodes=2, gpus=4, volume=None, max_hours=1)
POD = {"CDNET_POD_NAMESPACE": "lab", "CDNET_POD_NAME": "task", "CDNET_POD_UID": "123"}


@pytest.fixture
def placed(monkeypatch):
    """Calls `from_environment` with the layout and the given variables."""
    for name in (*POD, "KFP_POD_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(trainjob.LAYOUT_VARIABLE, json.dumps(asdict(LAYOUT)))

    def call(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return trainjob.from_environment()

    return call


def test_a_task_in_a_pod_starts_a_job(placed):
    assert placed(**POD) == (LAYOUT, trainjob.Pod("lab", "task", "123"))


def test_a_compiled_pipeline_under_kfp_local_trains_in_place(placed):
    assert placed() is None


@pytest.mark.parametrize("variables", [{"CDNET_POD_NAME": "task"}, {"KFP_POD_NAME": "task"}])
def test_a_pod_that_lacks_a_variable_does_not_train_in_the_launcher(placed, variables):
    with pytest.raises(Refusal, match=r"lacks .*CDNET_POD_UID"):
        placed(**variables)
