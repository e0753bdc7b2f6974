"""Turns the graph of stages into a Kubeflow pipeline's tasks.

A stage with workers becomes a loop. The task before the loop lists the items that have work left, so a stage that is
cached starts no pod and takes no GPU.
"""

from typing import Any

from kfp import dsl

from cdnet.components import steps
from cdnet.executors.base import Executor
from cdnet.executors.remote import has_workers
from cdnet.graph.order import COMMANDS, Command, runs_in_children, stage_names
from cdnet.graph.stage import ShardedStage, Stage
from cdnet.pipelines.placement import Cluster


class KubeflowExecutor(Executor):
    """Adds each stage's tasks to the pipeline that is being defined."""

    def __init__(self, cluster: Cluster, command: Command, plan: str, *after: dsl.PipelineTask) -> None:
        self._cluster = cluster
        self._command = command
        self._plan = plan
        self._first_after = after
        self._next_items: Any = None
        self.by_stage: dict[str, Any] = {}
        """The task of each stage so far."""
        self.last: Any = None

    def execute_stage(self, stage: Stage[Any]) -> None:
        if has_workers(stage, self._command):
            items = self._items_for(stage)
            with dsl.ParallelFor(items, name=f"{stage.name} loop", parallelism=self._cluster.parallelism) as item:
                self.last = self._add_task(stage, item)
            self._next_items = None
        elif runs_in_children(self._command, stage.name):
            self._next_items = None
            return  # The next task runs it for every row.
        else:
            self.last = self._after_last(self._add_task(stage, self._plan))
            returned = self.last.outputs["Output"]
            self._next_items = returned if returned.channel_type.startswith("List") else None
        self.by_stage[stage.name] = self.last

    def _items_for(self, stage: Stage[Any]) -> Any:
        if self._next_items is not None:
            return self._next_items
        listing = steps.shard_list(plan=self._plan, stage=stage.name)
        return self._cluster.place(self._after_last(listing)).output

    def _add_task(self, stage: Stage[Any], plan_or_shard: Any) -> Any:
        is_sharded = isinstance(stage, ShardedStage)
        argument = {"shard" if is_sharded else "plan": plan_or_shard}
        if hasattr(steps, stage.name):
            task = getattr(steps, stage.name)(**argument)
        else:
            component = steps.other_shard if is_sharded else steps.other_stage
            task = component(**argument, stage=stage.name).set_display_name(stage.name)
        if stage.resources == "launcher":
            return self._cluster.place_launcher(task)
        return self._cluster.place(task, gpu=stage.resources == "gpu", heavy=stage.resources != "small")

    def _after_last(self, task: dsl.PipelineTask) -> dsl.PipelineTask:
        return task.after(self.last) if self.last else task.after(*self._first_after)


def add_stages(cluster: Cluster, command: Command, plan: str) -> KubeflowExecutor:
    """Adds the tasks of all of a command's stages. `plan` is the output of the pipeline's first task."""
    executor = KubeflowExecutor(cluster, command, plan)
    executor.execute(stage_names(COMMANDS[command]))
    return executor


def to_encoder(cluster: Cluster, plan: str, *after: dsl.PipelineTask) -> dsl.PipelineTask:
    """For a pipeline of your own: adds the stages up to pre-training, and returns the last task."""
    return _up_to("pretrain", KubeflowExecutor(cluster, "run", plan, *after))


def to_features(cluster: Cluster, plan: str, *after: dsl.PipelineTask) -> dsl.PipelineTask:
    """For a pipeline of your own: adds the stages up to embedding, and returns the last task."""
    return _up_to("embed", KubeflowExecutor(cluster, "run", plan, *after))


def _up_to(target: str, executor: KubeflowExecutor) -> dsl.PipelineTask:
    stages = stage_names(COMMANDS["run"])
    executor.execute(stages[: stages.index(target) + 1])
    return executor.last
