import huggingface_hub.constants
import pytest
import torch

from cdnet.models import gpu


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    """The CPU takes the GPU's route: bfloat16, and each compiled function traced whole, forward and backward."""
    monkeypatch.setattr(gpu, "has_float16", lambda device: True)
    monkeypatch.setattr(gpu, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(gpu, "can_compile", lambda device: True)
    monkeypatch.setattr(
        gpu, "compile_function", lambda f: torch.compile(f, backend="aot_eager", dynamic=False, fullgraph=True)
    )
    monkeypatch.setattr("cdnet.models.detail._kernels_work", lambda device: False)
    monkeypatch.setattr("cdnet.cuda_graphs.GraphRecorder.record", lambda recorder, function: function)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An offline Hugging Face cache. Gives the folder for a repository's files."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def repository(name):
        root = tmp_path / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text("0" * 40)
        return root / "snapshots" / ("0" * 40)

    return repository
