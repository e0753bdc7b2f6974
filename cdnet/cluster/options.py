"""The options that place a pipeline on a cluster.

`cdnet submit`, `cdnet schedule` and the pipeline scripts all build their command-line options from these fields.
"""

# ruff: noqa: RUF009  (the calls below return fields, and no mutable default)

from dataclasses import dataclass, field
from typing import Any


def _option(default: Any, metavar: str, meaning: str) -> Any:
    if default:
        meaning += f" [default: {default}]"
    return field(default=default, metadata={"metavar": metavar, "help": meaning})


def _repeatable(metavar: str, meaning: str) -> Any:
    return field(default=None, metadata={"metavar": metavar, "help": f"{meaning} Repeatable."})


@dataclass(frozen=True)
class ClusterOptions:
    """Kubeflow fixes these values when a pipeline is compiled, so they cannot be parameters of a run."""

    image: str = _option("", "REF", "A container image with cdnet installed, as REPOSITORY@sha256:DIGEST.")
    volume: str | None = _option(None, "CLAIM", "A ReadWriteMany volume that every pod mounts at /data.")
    gpus: int | None = _option(1, "N", "GPUs on each pre-training node. With 0, no task uses a GPU.")
    nodes: int = _option(1, "N", "The number of pre-training nodes.")
    parallelism: int = _option(8, "N", "The most shards to run at once.")
    cores: int = _option(6, "N", "The cores of a task that reads slides or features.")
    cores_per_gpu: int | None = _option(None, "N", "The cores for each GPU of a pod, if not --cores.")
    memory_gib: int = _option(16, "GIB", "The memory of a task that reads slides or features, and for each GPU.")
    scratch_gb: int = _option(100, "GB", "The local disk that a task may fill with slides and features.")
    max_hours: float = _option(168, "HOURS", "The time limit of pre-training.")
    task_hours: float = _option(48, "HOURS", "The time limit of one attempt at any other task.")
    node_selector: list[str] | None = _repeatable("KEY=VALUE", "A label that every pod's node must have.")
    gpu_node_selector: list[str] | None = _repeatable("KEY=VALUE", "A further label for the pods with a GPU.")
    toleration: list[str] | None = _repeatable("KEY[=VALUE][:EFFECT]", "A taint that every pod tolerates.")
    gpu_toleration: list[str] | None = _repeatable("KEY[=VALUE][:EFFECT]", "A further taint for the pods with a GPU.")
    env: list[str] | None = _repeatable("NAME=VALUE", "An environment variable for every pod.")
    secret: list[str] | None = _repeatable("[NAME=]SECRET:KEY", "A variable that every pod gets from a Secret.")
    retry_policy: str | None = _option(
        None, "POLICY", "Always, OnFailure or OnError. Kubeflow Pipelines 2.17 refuses a pipeline that sets one."
    )
    pushgateway: str | None = _option(None, "URL", "The Pushgateway to which tasks send Prometheus metrics.")
