"""What the tasks of a run on other machines do: listing shards, running them, and completing what is left."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.errors import Refusal, TooManyFailures
from cdnet.executors import remote
from cdnet.graph.run import Run
from cdnet.graph.shards import balance
from cdnet.operations.commands import make_request
from cdnet.operations.demo import draw_cohort
from cdnet.planning.prepare import prepare
from tests.support import computed


@pytest.fixture
def slides(tmp_path):
    draw_cohort(tmp_path, patients=5)
    return sorted(tmp_path.glob("slides/*.svs"))


def plan(command, slides, store, **fields):
    settings = {"pretrain.batch_size": 4}
    return prepare(make_request(command, slides=slides, store=store, preset="tiny", settings=settings, **fields), print)


def reopened(run):
    """Each task is a new process."""
    return Run.open(run.uri, print)


@given(st.lists(st.integers(0, 1000), max_size=40), st.integers(1, 9))
def test_no_shard_could_give_a_slide_to_another_and_end_sooner(sizes, count):
    work = {str(number): size for number, size in enumerate(sizes)}
    shards = balance(work, count)
    assert sorted(name for shard in shards for name in shard) == sorted(work)
    loads = [sum(map(work.get, shard)) for shard in shards]
    for shard, load in zip(shards, loads, strict=True):
        assert all(load - work[name] <= min(loads) for name in shard if work[name])


def test_only_shards_with_new_slides_get_a_worker_and_listing_runs_none(slides, tmp_path):
    for given_slides, expected, new in ((slides[:4], [0, 1, 2], 4), (slides, [0, 1], 2), (slides, [], 0)):
        run = plan("tile", given_slides, tmp_path / "store", shards=3)
        assert [task.shard for task in remote.list_tasks(run, "tile")] == expected
        assert run.result()["work"] == {}
        for number in expected:
            remote.run_stage(reopened(run), "tile", number)
        remote.run_stage(reopened(run), "survey")
        assert run.result()["work"]["tile"] == {"computed": new, "cached": len(given_slides) - new, "failed": 0}
        assert run.finished


def test_a_shard_that_no_worker_ran_is_run_by_the_next_task(slides, tmp_path):
    run = plan("tile", slides, tmp_path / "store", shards=2)
    remote.run_stage(run, "tile", 0)
    remote.run_stage(run, "survey")
    assert computed(run.result()) == {"tile": 6}


def test_a_slide_that_fails_in_every_run_takes_no_gpu_and_a_retry_is_refused_again(tmp_path):
    (tmp_path / "cut.svs").write_bytes(b"II*\0")
    run = plan("pretrain", tmp_path, tmp_path / "store", gpus=4)
    assert remote.list_tasks(run, "tile") == []
    for _ in range(2):
        with pytest.raises(TooManyFailures):
            remote.run_stage(reopened(run), "survey")
    assert list(run.failures()) == ["cut"]
    assert run.result()["slide_counts"]["failed"] == 1


def test_a_slide_replaced_during_the_run_is_not_stored_under_its_old_content(slides, tmp_path):
    run = plan("tile", slides, tmp_path / "store")
    slides[2].write_bytes(slides[1].read_bytes())
    remote.run_stage(run, "tile")
    assert run.failures() == {slides[2].stem: "the file changed during the run"}


def test_an_index_lost_during_the_run_stops_it_before_pretraining(slides, tmp_path):
    run = plan("pretrain", slides, tmp_path / "store")
    remote.run_stage(run, "tile")
    min(tmp_path.glob("store/tile/*/*/tiles.parquet")).unlink()
    with pytest.raises(Refusal, match=r"tile indices of D\d\d-\d were lost"):
        remote.run_stage(reopened(run), "pretrain")
