"""Fetches the encoders that the user gave. It comes first, so that a wrong name stops a run before any long work."""

from cdnet.artifacts import encoders
from cdnet.artifacts.encoders import EncoderList
from cdnet.artifacts.grids import check_grids
from cdnet.config.encoders import parse_frozen
from cdnet.graph.costs import Forecast
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage


class ResolveEncoderStage(Stage[EncoderList]):
    def run(self, run: Run) -> TaskResult:
        stored = [encoders.obtain(run, name) for name in run.plan.encoders]
        check_grids(run)
        return TaskResult(results=encoders.register(run, stored))

    def estimate(self, run: Run, forecast: Forecast) -> None:
        """Refuses a name that timm does not know, so that a dry run finds the mistake without fetching anything."""
        if run.recorded(self.name):
            return
        parts = [part for name in run.plan.encoders for part in encoders.parts(name)]
        sources = [parse_frozen(part).source for part in parts if not encoders.find(run, part)]
        for source in sources:
            if ":" not in source:  # A source with a scheme is on Hugging Face or in a folder.
                from cdnet.models.timm_models import registered_config

                registered_config(source)


STAGE = ResolveEncoderStage()
