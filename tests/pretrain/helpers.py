import functools
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from cdnet.models.folder import load_encoder
from cdnet.pretrain import loader, views_cpu
from cdnet.pretrain.launch import pretrain
from cdnet.pretrain.packs import PackWriter
from tests.models.helpers import tiny


def write_pack(path, tiles):
    with PackWriter(path, path.stem, 90) as writer:
        for index, tile in enumerate(tiles):
            writer.add(np.array([(896 * index, 0)]), tile[None])
    return path


def quick(**changes):
    """A run of a second or two that uses every random choice, drop path included."""
    return tiny(**{"max_steps": 6, "batch_size": 5, "view_px": 48, "drop_path": 0.3, "warmup_fraction": 0.3} | changes)


def run(packs, settings, folder, on_progress=lambda progress: None):
    (folder / "out").mkdir(parents=True, exist_ok=True)
    return pretrain(packs, settings, checkpoints=folder / "checkpoints", out=folder / "out", on_progress=on_progress)


@contextmanager
def decoding_once():
    """For many epochs on few tiles, which would spend most of their time on the same pixels."""
    contexts, context_of = {}, views_cpu.context_of

    def remembered(tile):
        if id(tile) not in contexts:
            contexts[id(tile)] = context_of(tile)
        return contexts[id(tile)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "decode", functools.cache(loader.decode))
        patch.setattr(views_cpu, "context_of", remembered)
        yield


def weights(folder):
    return torch.cat([value.flatten() for value in load_encoder(folder / "out").state_dict().values()])


def health(folder):
    return pq.read_table(folder / "out/health.parquet").to_pydict()
