"""Work that is already done is not given to a worker, and not waited for."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from cdnet.executors.local import LocalExecutor
from cdnet.graph.stage import load_stages
from cdnet.operations.commands import make_request
from cdnet.planning.prepare import prepare
from cdnet.viewer.catalogue import _Recent


@pytest.mark.slow
def test_only_a_prediction_and_heat_maps_that_the_store_lacks_need_a_worker(study, tmp_path):
    def stages_that_need_one(*settings):
        slide = study.home / "slides/s01.svs"
        settings = ["predict.top_tiles=0", *settings]
        request = make_request("predict", slides=slide, model=study.model, store=tmp_path, settings=settings)
        run = prepare(request, lambda _: None)
        needed = []
        for stage in load_stages(run.plan.stages):
            if stage.resources == "cpu" and stage.needs_worker(run):
                needed.append(stage.name)
            LocalExecutor(run).execute_stage(stage)
        return needed

    assert stages_that_need_one("predict.heatmaps=false") == ["predict"]
    assert stages_that_need_one() == ["heatmap"]
    assert stages_that_need_one() == []


def test_the_viewer_opens_a_slide_once_and_serves_the_others_meanwhile():
    recent = _Recent(2)
    started, may_finish = Event(), Event()

    def open_slowly():
        started.set()
        return may_finish.wait(30)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(recent.get, "slow", open_slowly)
        started.wait()
        second = pool.submit(recent.get, "slow", lambda: "opened again")
        assert recent.get("quick", lambda: "open") == "open"
        may_finish.set()
        assert first.result() is second.result() is True
