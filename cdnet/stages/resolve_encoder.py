"""Fetches the encoders that the user gave. It comes first, so that a wrong name stops a run before any long work."""

from cdnet.artifacts import encoders
from cdnet.artifacts.encoders import EncoderList
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage


class ResolveEncoderStage(Stage[EncoderList]):
    def run(self, run: Run) -> TaskResult:
        stored = [encoders.obtain(run, name) for name in run.plan.encoders]
        return TaskResult(results=encoders.register(run, stored))


STAGE = ResolveEncoderStage()
