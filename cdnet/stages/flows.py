"""The steps that each command takes in its own process. `cdnet run` takes them as Kubeflow tasks instead."""

from collections.abc import Callable

from cdnet.stages import ledger
from cdnet.stages.collect import collect
from cdnet.stages.embed import embed
from cdnet.stages.evaluate import evaluate
from cdnet.stages.pack import pack
from cdnet.stages.predict import predict
from cdnet.stages.pretrain import pretrain
from cdnet.stages.report import report
from cdnet.stages.run import Run
from cdnet.stages.survey import survey
from cdnet.stages.tile import tile
from cdnet.stages.watch import watched

_FLOWS: dict[str, tuple[Callable[[Run], object], ...]] = {
    "tile": (tile, survey, ledger.refuse_if_too_many_failed),
    "pretrain": (tile, survey, pack, pretrain),
    "embed": (pretrain, tile, survey, embed, collect, ledger.refuse_if_too_many_failed),
    "predict": (pretrain, tile, survey, embed, collect, predict, ledger.refuse_if_too_many_failed),
    "evaluate": (evaluate, report),
}


def execute(run: Run) -> None:
    with watched(run):
        for step in _FLOWS[run.plan.goal]:
            step(run)
        run.finish()
