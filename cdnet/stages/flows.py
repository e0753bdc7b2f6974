"""The steps that each command takes in its own process. `cdnet run` takes them as Kubeflow tasks instead."""

from collections.abc import Callable

from cdnet.stages import ledger
from cdnet.stages.collect import collect
from cdnet.stages.deliver import check_destination, deliver
from cdnet.stages.dependence import record_dependence
from cdnet.stages.embed import embed
from cdnet.stages.evaluate import evaluate
from cdnet.stages.heatmaps import heatmaps
from cdnet.stages.pack import pack
from cdnet.stages.predict import load_torch_meanwhile, predict
from cdnet.stages.pretrain import pretrain
from cdnet.stages.report import report
from cdnet.stages.run import Run
from cdnet.stages.survey import survey
from cdnet.stages.tile import tile
from cdnet.stages.watch import watched

AFTER_EMBEDDING = (collect, predict, heatmaps, deliver, ledger.refuse_if_too_many_failed)
"""Of a prediction."""
_TO_FEATURES = (pretrain, load_torch_meanwhile, tile, survey, embed)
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
