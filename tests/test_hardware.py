"""A GPU that is there, and that CUDA cannot start."""

import pytest
import torch

from cdnet import compute, hardware
from cdnet.errors import Refusal
from cdnet.slide_io.devices import devices
from tests.mil.reference import fit_classes
from tests.mil.test_training import toy
from tests.models.helpers import textured
from tests.pretrain.helpers import quick, run, write_pack


@pytest.fixture(autouse=True)
def old_driver(monkeypatch, tmp_path):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML still counts it.
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def in_a_pod(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")


STEPS = {
    "pretrain": lambda folder: run([write_pack(folder / "a.parquet", textured(16))], quick(), folder),
    "embed": lambda folder: devices(),
    "evaluate": lambda folder: fit_classes(*toy(), epochs=1),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("evidence", ["device file", "variable"])
def test_a_pod_whose_gpu_cannot_start_is_refused(step, evidence, in_a_pod, tmp_path, monkeypatch):
    if evidence == "variable":
        monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "GPU-0d3f")
    else:
        (tmp_path / "nvidia3").touch()
    with pytest.raises(Refusal, match=r"was given a GPU, but CUDA cannot start: The NVIDIA driver .* too old"):
        STEPS[step](tmp_path)


def test_another_machine_goes_on_with_a_warning(tmp_path):
    (tmp_path / "nvidia0").touch()
    with pytest.warns(UserWarning, match="too old"), compute.recording() as used:
        assert devices() == ["cpu"]
    assert len(used.fallbacks) == 1


@pytest.mark.filterwarnings("error")
def test_a_pod_with_no_gpu_or_a_hidden_one_uses_the_cpu(in_a_pod, tmp_path, monkeypatch):
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")  # as NVIDIA's base images set it
    assert devices() == ["cpu"]
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices() == ["cpu"]
