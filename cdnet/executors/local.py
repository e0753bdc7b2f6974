"""Runs the graph in this process."""

from dataclasses import dataclass
from typing import Any

from cdnet.executors.base import Executor
from cdnet.graph.children import runs_of_stage
from cdnet.graph.failures import refuse_too_many
from cdnet.graph.monitor import monitored
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage, load_stages


@dataclass
class LocalExecutor(Executor):
    """Runs each task that has no result yet, so it also completes what other machines have left."""

    run: Run

    def execute_stage(self, stage: Stage[Any]) -> None:
        for run in runs_of_stage(self.run, stage.name):
            if run is self.run:
                for number in range(stage.task_count(run.plan)):
                    run_task(run, stage, number)
            elif not run.recorded(stage.name):
                run.save()
                with monitored(run):
                    LocalExecutor(run).execute_stage(stage)
                self.run.restart_clock()
        if stage.name == self.run.plan.stages[-1]:
            refuse_too_many(self.run, self.run.failures())
            self.run.finish()


def run_task(run: Run, stage: Stage[Any], number: int) -> None:
    if not run.recorded(stage.name, number):
        run.record(stage.name, stage.run_task(run, number), number)


def execute(run: Run) -> None:
    """Carries out a whole run whose plan is stored."""
    with monitored(run):
        for stage in load_stages(run.plan.stages):
            stage.prepare(run)
        LocalExecutor(run).execute(run.plan.stages)
