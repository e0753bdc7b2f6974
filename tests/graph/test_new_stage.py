"""A stage that is added to a copy of the package, in one file and one line, is known everywhere."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cdnet
from cdnet.operations.demo import draw_cohort

STAGE = '''
"""Stores each slide's number of tiles."""

from cdnet.artifacts import tile_index
from cdnet.graph.costs import Cost
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.stage import Folder, ShardedStage
from cdnet.store.keys import digest


class CensusStage(ShardedStage):
    resources = "cpu"
    folders = {"census": Folder("tile counts")}

    def work_left(self, run):
        slides = tile_index.usable(run, run.plan.slides)
        return {tiled.slide_id: 1 for tiled in slides if not run.store.find("census", digest(tiled.identity))}

    def process(self, run, slides):
        computed = 0
        for tiled in tile_index.usable(run, slides):
            _, is_new = run.store.ensure("census", digest(tiled.identity), lambda _: {"tiles": tiled.n_tiles})
            computed += is_new
        return TaskResult(work=tally(computed, len(slides) - computed))

    def estimate(self, run, forecast):
        return Cost(tally(len(forecast.slides), 0), seconds=3600)


STAGE = CensusStage()
'''

SCRIPT = """
import json, shutil
from kfp import dsl, local
from cdnet import api
from cdnet.components.task import start
from cdnet.graph import metrics
from cdnet.graph.history import find_run
from cdnet.operations.commands import make_request
from cdnet.operations.garbage import find_garbage
from cdnet.pipelines import graph, tcga_lung
from cdnet.pipelines.placement import LOCAL, Cluster
from cdnet.store.outputs import open_storage

found = {"dry run": api.tile("slides", dry_run=True).json["dry_run"], "run": api.tile("slides").json}
storage = open_storage("cdnet-store")
gauges = metrics.result_gauges(find_run(storage, found["run"]["run"]))
found["metrics"] = [(s.name, s.labels, s.value) for gauge in gauges for s in gauge.samples]
found["gc"] = {kind: len(groups) for kind, groups in find_garbage(storage, days=0).groups.items()}
found["pipeline"] = str(tcga_lung.build(Cluster()).pipeline_spec)


@dsl.pipeline
def tiling(plan: str):
    graph.add_stages(LOCAL, "tile", plan)


local.init(local.SubprocessRunner(use_venv=False), pipeline_root="tasks")
api.tile("slides", store="other")
shutil.rmtree("other/census")
tiling(plan=start(make_request("tile", slides="slides", store="other")))
found["under kfp.local"] = len(open_storage("other").children("census"))
json.dump(found, open("found.json", "w"))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(cdnet.__file__).parent, folder / "cdnet")
    (package / "stages/census.py").write_text(STAGE)
    order = package / "graph/order.py"
    line = '    "survey": "tiling",\n'
    order.write_text(order.read_text().replace(line, f'{line}    "census": "tiling",\n'))
    draw_cohort(folder, patients=2)
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return json.loads((folder / "found.json").read_text())


def test_it_is_in_the_run(found):
    assert found["run"]["work"]["census"] == {"computed": 3, "cached": 0}


def test_it_is_in_the_dry_run(found):
    assert found["dry run"]["work"]["census"]["computed"] == 3
    assert found["dry run"]["hours"] == found["dry run"]["stages"]["census"]["hours"] == 1


def test_it_is_in_gc(found):
    assert found["gc"]["census"] == 3


def test_it_is_in_the_metrics(found):
    assert ["cdnet_stage_items", {"stage": "census", "outcome": "computed"}, 3] in found["metrics"]


def test_it_is_in_the_compiled_pipeline_and_runs_there(found):
    assert 'name: "census"' in found["pipeline"]
    assert found["under kfp.local"] == 3
