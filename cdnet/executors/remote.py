"""What a task on another machine calls. It is given a plan, a stage and perhaps a shard, and finds the rest stored."""

from typing import Any, NamedTuple

from cdnet.executors import local
from cdnet.graph.children import runs_of_stage
from cdnet.graph.order import COMMANDS, Command, position, runs_in_children, stage_names
from cdnet.graph.run import Run
from cdnet.graph.stage import ShardedStage, Stage, load_stage


class WorkerTask(NamedTuple):
    plan: str
    """The URI of the run's plan, which may be a child's."""
    shard: int | None


def has_workers(stage: Stage[Any], command: Command) -> bool:
    """Whether the stage's tasks are listed first, and then started side by side."""
    return stage.on_demand or (runs_in_children(command, stage.name) and stage.resources != "small")


def run_stage(run: Run, stage: str, shard: int | None = None) -> None:
    """Runs one shard of a stage. Without a shard, it runs all that is unfinished up to the end of that stage."""
    if shard is None:
        _run_stages_before(run, position(stage) + 1)
    elif stage in run.plan.stages:
        local.run_task(run, load_stage(stage), shard)


def list_tasks(run: Run, name: str) -> list[WorkerTask]:
    """Returns those of a stage's tasks that need a worker, and runs none of them.

    The tasks that need no worker are run by the next call for a later stage. So this call first runs any that an
    earlier stage has left.
    """
    _run_stages_before(run, position(name))
    if name not in run.plan.stages:
        return []
    stage = load_stage(name)
    is_sharded = isinstance(stage, ShardedStage)
    return [WorkerTask(owner.uri, number if is_sharded else None) for owner, number in tasks_for_workers(run, stage)]


def tasks_for_workers(run: Run, stage: Stage[Any]) -> list[tuple[Run, int]]:
    """Returns the run and the number of each task that needs a worker. It stores the plans of the child runs."""
    tasks = []
    for owner in runs_of_stage(run, stage.name):
        if owner is not run:
            owner.save()
        tasks += [(owner, number) for number in stage.tasks_for_workers(owner)]
    return tasks


def list_next_tasks(run: Run, finished: str) -> list[WorkerTask]:
    """Returns the workers' tasks of the stage that follows the `finished` one, if that stage has workers."""
    command = run.plan.goal
    later = [name for name in stage_names(COMMANDS[command]) if position(name) > position(finished)]
    if later and has_workers(load_stage(later[0]), command):
        return list_tasks(run, later[0])
    return []


def _run_stages_before(run: Run, stop: int) -> None:
    local.LocalExecutor(run).execute(name for name in run.plan.stages if position(name) < stop)
