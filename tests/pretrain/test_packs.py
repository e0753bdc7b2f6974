import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cdnet.errors import Refusal
from cdnet.pretrain.jpeg import decode
from cdnet.pretrain.loop import micro_batches
from cdnet.pretrain.packs import Packs, PackWriter
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.sampling import samples
from cdnet.pretrain.schedule import plan_schedule
from tests.models.helpers import textured
from tests.pretrain.helpers import quick, write_pack


def test_tiles_come_back_in_row_order_however_they_were_added(tmp_path):
    tiles, xy = textured(4), np.array([(0, 0), (896, 0), (0, 896), (896, 896)])
    with PackWriter(tmp_path / "a", "slide", 90) as writer:
        writer.add(xy[[3, 1]], tiles[[3, 1]].contiguous(memory_format=torch.channels_last))
        writer.add(xy[:0], tiles[:0])
        writer.add(xy[[2, 0]], tiles[[2, 0]])
    packs = Packs([tmp_path / "a"])
    for index, tile in enumerate(tiles):
        assert np.abs(decode(packs.read(index)) - tile.permute(1, 2, 0).float().numpy()).mean() < 8
    assert pq.read_table(tmp_path / "a")["jpeg"].to_pylist() == [packs.read(index) for index in (3, 1, 2, 0)]


def test_a_tile_larger_than_a_parquet_page(tmp_path):
    noise = torch.randint(256, (2, 3, 896, 896), dtype=torch.uint8)
    with PackWriter(tmp_path / "a", "slide", 100) as writer:
        writer.add(np.array([(0, 0), (1, 0)]), noise)
    assert len(Packs([tmp_path / "a"]).read(1)) > 2**20


def test_the_order_of_packs_and_an_empty_one_change_nothing(packs, tmp_path):
    with PackWriter(tmp_path / "empty", "empty", 90):
        pass
    shuffled = Packs([packs[2], tmp_path / "empty", packs[0], packs[1]])
    assert (len(shuffled), shuffled.digest()) == (18, Packs(packs).digest())
    assert shuffled.digest() != Packs(packs[:2]).digest()


def test_a_writer_that_fails_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="uint8"), PackWriter(tmp_path / "a", "slide", 90) as writer:
        writer.add(np.zeros((1, 2)), torch.zeros(1, 3, 896, 896))
    assert not list(tmp_path.iterdir())


def test_damage_is_refused_by_name(tmp_path, monkeypatch):
    path = write_pack(tmp_path / "a.parquet", textured(1))
    data = path.read_bytes()
    path.write_bytes(data[:5000] + bytes(10) + data[5010:])
    with pytest.raises(Refusal, match=r"a\.parquet is damaged"):
        Packs([path]).read(0)
    path.write_bytes(data[:5000])
    with pytest.raises(Refusal, match=r"a\.parquet cannot be read"):
        Packs([path])
    pq.write_table(pa.table({"x": [1]}), path)
    with pytest.raises(Refusal, match="not a pack"):
        Packs([path])
    with monkeypatch.context() as later:
        later.setattr("cdnet.pretrain.packs.VERSION", 2)
        write_pack(path, textured(1))
    with pytest.raises(Refusal, match="format version 2"):
        Packs([path])


@given(batch=st.integers(4, 40), count=st.integers(1, 4), micro=st.integers(1, 12), first=st.integers(0, 5))
def test_ranks_take_disjoint_shares_of_an_order_that_a_restart_repeats(batch, count, micro, first):
    settings = quick(batch_size=batch, micro_batch_size=micro, epochs=2, max_steps=None)
    schedule = plan_schedule(125, settings)
    whole = list(samples(125, schedule, 2, 0))
    parts = [part for rank in range(count) for part in micro_batches(settings, Ranks(torch.device("cpu"), rank, count))]
    assert [index for part in parts for index in range(batch)[part]] == list(range(batch))
    assert max(part.stop - part.start for part in parts) <= micro
    epochs = np.concatenate([sample.tiles for sample in whole]).reshape(2, -1)
    assert all(len(set(epoch)) == len(epoch) and np.ptp(epoch[:batch]) > batch for epoch in epochs)
    assert not np.array_equal(*epochs)
    for sample, again in zip(whole[first:], samples(125, schedule, 2, first), strict=True):
        assert np.array_equal(sample.tiles, again.tiles)
        assert np.array_equal(sample.choices, again.choices)
        assert np.array_equal(sample.keep, again.keep)
