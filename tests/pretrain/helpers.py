import numpy as np
import pyarrow.parquet as pq
import torch

from cdnet.models.encoder import load_encoder
from cdnet.pretrain.launch import pretrain
from cdnet.pretrain.packs import PackWriter
from tests.models.helpers import tiny


def write_pack(path, tiles):
    with PackWriter(path, path.stem, 90) as writer:
        writer.add(np.array([(896 * index, 0) for index in range(len(tiles))]), tiles)
    return path


def quick(**changes):
    """A run of a second or two that uses every random choice, drop path included."""
    return tiny(**{"max_steps": 6, "batch_size": 5, "view_px": 48, "drop_path": 0.3, "warmup_fraction": 0.3} | changes)


def run(packs, settings, folder, on_progress=lambda progress: None):
    (folder / "out").mkdir(parents=True, exist_ok=True)
    return pretrain(packs, settings, checkpoints=folder / "checkpoints", out=folder / "out", on_progress=on_progress)


def weights(folder):
    return torch.cat([value.flatten() for value in load_encoder(folder / "out").state_dict().values()])


def health(folder):
    return pq.read_table(folder / "out/health.parquet").to_pydict()
