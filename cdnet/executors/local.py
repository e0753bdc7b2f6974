"""The steps that each command takes in its own process. `cdnet run` takes them as Kubeflow tasks instead."""

import importlib
import threading
from collections.abc import Callable

from cdnet.artifacts import slide_table
from cdnet.artifacts.dependence import record_dependence
from cdnet.graph.monitor import watched
from cdnet.graph.run import Run
from cdnet.stages.collect import collect
from cdnet.stages.deliver import check_destination, deliver
from cdnet.stages.embed import embed
from cdnet.stages.evaluate import evaluate
from cdnet.stages.heatmap import heatmaps
from cdnet.stages.pack import pack
from cdnet.stages.predict import predict
from cdnet.stages.pretrain import pretrain
from cdnet.stages.report import report
from cdnet.stages.survey import survey
from cdnet.stages.tile import pending, tile


def _load_torch_meanwhile(run: Run) -> None:
    """Importing it is the longest part of one slide's prediction, and this process is idle while workers tile."""
    if pending(run, run.plan.slides):
        threading.Thread(target=importlib.import_module, args=("torch",)).start()


AFTER_EMBEDDING = (collect, predict, heatmaps, deliver, slide_table.refuse_if_too_many_failed)
"""Of a prediction."""
_TO_FEATURES = (pretrain, _load_torch_meanwhile, tile, survey, embed)
_PREDICT_FEATURES = (check_destination, predict, heatmaps, deliver)
_FLOWS: dict[str, tuple[Callable[[Run], object], ...]] = {
    "tile": (tile, survey, slide_table.refuse_if_too_many_failed),
    "pretrain": (tile, survey, pack, pretrain),
    "embed": (*_TO_FEATURES, collect, slide_table.refuse_if_too_many_failed, record_dependence),
    "predict": (check_destination, *_TO_FEATURES, *AFTER_EMBEDDING),
    "evaluate": (evaluate, report),
}


def execute(run: Run) -> None:
    with watched(run):
        for step in _PREDICT_FEATURES if run.plan.model and run.plan.features else _FLOWS[run.plan.goal]:
            step(run)
        run.finish()
