"""Gives each row of a study its encoder, and joins the two networks of a row that is a fusion."""

from cdnet.artifacts import encoders
from cdnet.artifacts.encoders import EncoderList
from cdnet.graph.children import pretraining_runs
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage
from cdnet.stages import pretrain


class FuseStage(Stage[EncoderList]):
    def run(self, run: Run) -> TaskResult:
        uris = [pretrain.STAGE.output(child)["encoder"] for child in pretraining_runs(run)]
        trained = dict(zip(run.plan.pretrainings, uris, strict=True))
        stored = [encoders.obtain(run, encoders.row_name(parts, trained)) for parts in run.plan.encoder_rows]
        return TaskResult(results=encoders.register(run, stored, quiet=True))  # Earlier stages have warned.


STAGE = FuseStage()
