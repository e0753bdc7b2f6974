"""What every way of running the graph has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from cdnet.graph.stage import Stage, load_stages


class Executor(ABC):
    """Decides where each stage's tasks run. One that uses other machines has them call `executors.remote`."""

    def execute(self, stages: Iterable[str]) -> None:
        for stage in load_stages(stages):
            self.execute_stage(stage)

    @abstractmethod
    def execute_stage(self, stage: Stage[Any]) -> None:
        """Runs the stage's tasks, or arranges that they run, after those of the stages before it."""
