"""Workers: their isolation, their lifetime, and what streams through them."""

import os
import select
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.parallel import map_ahead, thread_pool
from cdnet.slides.chunks import split_into_chunks
from cdnet.slides.jobs import IndexJob, ReadJob, TileBatch
from cdnet.slides.scale import find_scale
from cdnet.slides.stream import TileStreamer, stream_tiles
from cdnet.slides.tiling import index_slides
from cdnet.slides.workers import TaskFailed, WorkerBug, Workers
from tests.slides.drawing import error, grid, read, stream, texture, write_slide

pytestmark = pytest.mark.new_workers
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("intact") / "a.svs", texture(1792, 896))


@pytest.fixture
def stuck(tmp_path):
    """Opening it blocks, as on a dead network drive."""
    os.mkfifo(tmp_path / "stuck.svs")
    return str(tmp_path / "stuck.svs")


def our_workers():
    workers = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if "cdnet.slides.workers" in " ".join(child.cmdline()):
                workers.append(child.pid)
    return workers


def run(tmp_path, script, *arguments):
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    return subprocess.Popen([sys.executable, tmp_path / "script.py", *arguments], stdout=subprocess.PIPE, text=True)


@given(st.lists(st.tuples(st.integers(-9, 99), st.integers(-9, 99)), max_size=60), st.integers(1, 16))
def test_chunks_hold_each_row_once(corners, tiles):
    chunks = list(split_into_chunks(0, ReadJob("a", np.array(corners), 7), tiles))
    assert sorted(row for chunk in chunks for row in chunk.rows) == list(range(len(corners)))
    assert [chunk.is_last for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


@given(st.integers(0, 30), st.integers(1, 6))
def test_work_runs_no_further_ahead_than_asked(count, ahead):
    taken = []
    with thread_pool(3) as pool:
        results = map_ahead(pool, lambda item: item, (taken.append(item) or item for item in range(count)), ahead)
        seen = [(result, len(taken)) for result in results]
    assert seen == [(item, min(count, item + 1 + ahead)) for item in range(count)]


def test_batches_are_full_and_the_same_for_any_number_of_workers(path):
    xy = np.random.default_rng(0).integers(0, (896, 1), (41, 2))
    jobs = [ReadJob(path, xy, 896), ReadJob(path, xy[:0], 0), ReadJob(path, xy[:3], 896)]
    expected, orders = read(path, xy), []
    for workers in (1, 3):
        order = []
        for item in stream_tiles(jobs, ReadingSettings(workers=workers), 20):
            if isinstance(item, TileBatch):
                assert np.array_equal(item.pixels.permute(0, 2, 3, 1).numpy(), expected[item.rows])
            order.append((item.job, item.rows.tolist() if isinstance(item, TileBatch) else []))
        orders.append(order)
    assert orders[0] == orders[1]
    assert [(job, len(rows)) for job, rows in orders[0]] == [(0, 20), (0, 20), (0, 1), (0, 0), (1, 0), (2, 3), (2, 0)]


def test_a_hang_costs_one_slide(path, stuck):
    [(_, found)] = index_slides([IndexJob(stuck)], TilingSettings(), ReadingSettings(timeout_seconds=0.5))
    assert found.status == "failed" and "hung" in found.reason
    tiles, ends = stream([ReadJob(stuck, grid(40, 1), 896), ReadJob(path, grid(2, 1), 896)], timeout_seconds=5)
    assert "hung" in ends[0].error and ends[1].error is None and list(map(len, tiles)) == [0, 2]


@on_linux
def test_a_crash_costs_one_slide(path, stuck):
    others = set(our_workers())

    def crash_the_reader():
        with Path(stuck).open("wb"):  # Returns once the worker has opened it.
            [worker] = set(our_workers()) - others
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=crash_the_reader, daemon=True).start()
    tiles, ends = stream([ReadJob(name, grid(2, 1), 896) for name in (path, stuck, path, f"{path}.gone")])
    assert [end.error for end in ends] == [
        None,
        "the decoder crashed (Killed).",
        None,
        "unreadable: No such file or directory.",
    ]
    assert error(tiles[0][1], tiles[2][1]) == 0


def test_a_worker_survives_an_error_and_is_replaced_after_an_exit():
    with Workers(1, 60) as workers:
        first = workers.call(os.getpid)
        with pytest.raises(TaskFailed, match=r"^no scale"):
            workers.call(find_scale, {})
        with pytest.raises(WorkerBug, match=r"(?s)Traceback.*in find_scale.*AttributeError"):
            workers.call(find_scale, None)
        with pytest.raises(WorkerBug, match="cannot pickle"):
            workers.call(threading.Lock)
        assert workers.call(os.getpid) == first
        with pytest.raises(TaskFailed, match="exit status 3"):
            workers.call(os._exit, 3)
        assert workers.call(os.getpid) != first


def test_a_bug_in_a_worker_stops_the_run_and_fails_no_slide(path):
    with pytest.raises(WorkerBug, match="TypeError"):
        list(index_slides([IndexJob(path, mpp="not a number")], TilingSettings(), ReadingSettings(workers=1)))
    with pytest.raises(WorkerBug, match="TypeError"):
        stream([ReadJob(None, grid(1, 1), 896)])


@on_linux
def test_leaving_a_stream_early_ends_its_workers(path, stuck):
    others = set(our_workers())
    items = stream_tiles([ReadJob(name, grid(2, 1), 896) for name in (path, stuck)], ReadingSettings(workers=2), 2)
    assert len(next(items).rows) == 2
    items.close()
    assert set(our_workers()) <= others


@on_linux
def test_workers_serve_one_list_of_slides_after_another_and_keep_nothing_of_them(tmp_path):
    """The slides have one name and one shape, and each leaves half-used stored tiles in the workers' shared memory."""
    others, started, path, xy = set(our_workers()), [], tmp_path / "a.svs", grid(2, 1) + 40
    with closing(TileStreamer(ReadingSettings(workers=2), 2)) as streamer:
        for seed in range(3):
            write_slide(path, texture(1900, 1000, seed=seed))
            items = streamer.stream([ReadJob(str(path), xy, 896)])
            [tiles] = [item.pixels.permute(0, 2, 3, 1).numpy() for item in items if isinstance(item, TileBatch)]
            assert np.array_equal(tiles, read(path, xy))
            started.append(set(our_workers()) - others)
            assert path not in [file.resolve() for pid in started[-1] for file in Path(f"/proc/{pid}/fd").iterdir()]
    assert len(started[0]) == 2 and started[0] == started[1] == started[2]
    assert set(our_workers()) <= others


@on_linux
def test_a_busy_worker_dies_with_its_parent(tmp_path):
    script = """
        import os, time
        from cdnet.slides.workers import Workers
        workers = Workers(1, 600)
        print(workers.call(os.getpid), flush=True)
        workers.call(time.sleep, 600)
    """
    with run(tmp_path, script) as parent:
        worker = os.pidfd_open(int(parent.stdout.readline()))
        parent.kill()
    assert select.select([worker], [], [], 30)[0]


def test_an_unguarded_script_with_few_descriptors_gets_through_many_slides(tmp_path):
    for number in range(150):
        (tmp_path / f"{number}.svs").symlink_to(tmp_path / "a.slide")
    write_slide(tmp_path / "a.slide", texture(448, 448), mpp=None)
    script = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        from cdnet.config.tiling import ReadingSettings, TilingSettings
        from cdnet.slides.discover import find_slides
        from cdnet.slides.jobs import IndexJob, ReadJob, TileBatch
        from cdnet.slides.stream import stream_tiles
        from cdnet.slides.direct import read_tiles
        from cdnet.slides.tiling import index_slides

        paths, reading = [slide.path for slide in find_slides([sys.argv[1]])], ReadingSettings(workers=2)
        indexes = list(index_slides([IndexJob(path) for path in paths], TilingSettings(mpp=1.0), reading))
        print("torch" in sys.modules)
        jobs = [ReadJob(paths[number], index.xy, index.size) for number, index in indexes]
        sums = [item.pixels.numpy().sum() for item in stream_tiles(jobs, reading, 8) if isinstance(item, TileBatch)]
        sums += [batch.numpy().sum() for job in jobs for batch in read_tiles(job.path, job.xy, mpp=1.0)]
        print(len(sums), len(set(sums)))
    """
    with run(tmp_path, script, tmp_path) as process:
        assert process.stdout.read().split() == ["False", "300", "1"]
    assert process.returncode == 0
