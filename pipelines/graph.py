"""The stretches of tasks that pipelines share. Each takes a plan's encoded URI, and returns its last task.

The task before a loop lists the shards that have work, so a stage that is cached starts no pod and takes no GPU.
"""

from kfp import dsl

from cdnet.components import steps
from cdnet.pipelines.placement import Cluster


def to_encoder(cluster: Cluster, plan: str, *after: dsl.PipelineTask) -> dsl.PipelineTask:
    """Tiles the slides, and pre-trains or fetches the plan's encoders."""
    listed = cluster.place(steps.shard_list(plan=plan).after(*after))
    tile = cluster.fan_out(steps.tile, listed, gpu=True)
    survey = cluster.place(steps.survey(plan=plan).after(tile))
    pack = cluster.fan_out(steps.pack, survey)
    return cluster.place_launcher(steps.pretrain(plan=plan).after(pack))


def to_features(cluster: Cluster, plan: str, *after: dsl.PipelineTask) -> dsl.PipelineTask:
    """The same, and embeds the slides. The task that follows calls the collect step."""
    return cluster.fan_out(steps.embed, to_encoder(cluster, plan, *after), gpu=True)
