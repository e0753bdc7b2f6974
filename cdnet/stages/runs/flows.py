"""The steps that each command takes in its own process. `cdnet run` takes them as Kubeflow tasks instead."""

import importlib
import threading
from collections.abc import Callable

from cdnet.stages.embedding.collect import collect
from cdnet.stages.embedding.dependence import record_dependence
from cdnet.stages.embedding.embed import embed
from cdnet.stages.evaluation.evaluate import evaluate
from cdnet.stages.evaluation.report import report
from cdnet.stages.prediction.deliver import check_destination, deliver
from cdnet.stages.prediction.heatmaps import heatmaps
from cdnet.stages.prediction.predict import predict
from cdnet.stages.pretraining.pack import pack
from cdnet.stages.pretraining.pretrain import pretrain
from cdnet.stages.runs.run import Run
from cdnet.stages.runs.watch import watched
from cdnet.stages.tiling import ledger
from cdnet.stages.tiling.survey import survey
from cdnet.stages.tiling.tile import pending, tile


def _load_torch_meanwhile(run: Run) -> None:
    """Importing it is the longest part of one slide's prediction, and this process is idle while workers tile."""
    if pending(run, run.plan.slides):
        threading.Thread(target=importlib.import_module, args=("torch",)).start()


AFTER_EMBEDDING = (collect, predict, heatmaps, deliver, ledger.refuse_if_too_many_failed)
"""Of a prediction."""
_TO_FEATURES = (pretrain, _load_torch_meanwhile, tile, survey, embed)
_PREDICT_FEATURES = (check_destination, predict, heatmaps, deliver)
_FLOWS: dict[str, tuple[Callable[[Run], object], ...]] = {
    "tile": (tile, survey, ledger.refuse_if_too_many_failed),
    "pretrain": (tile, survey, pack, pretrain),
    "embed": (*_TO_FEATURES, collect, ledger.refuse_if_too_many_failed, record_dependence),
    "predict": (check_destination, *_TO_FEATURES, *AFTER_EMBEDDING),
    "evaluate": (evaluate, report),
}


def execute(run: Run) -> None:
    with watched(run):
        for step in _PREDICT_FEATURES if run.plan.model and run.plan.features else _FLOWS[run.plan.goal]:
            step(run)
        run.finish()
