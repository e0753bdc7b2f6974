"""The options that place a pipeline on a cluster.

`cdnet submit`, `cdnet schedule` and the pipeline scripts all build their command-line options from these fields.
"""

from dataclasses import dataclass, field
from typing import Any


def flag(name: str) -> str:
    """Returns the command-line spelling of a field, such as `--max-hours` for `max_hours`."""
    return f"--{name.replace('_', '-')}"


def _option(default: Any, metavar: str, meaning: str) -> Any:
    if default:
        meaning += f" [default: {default}]"
    return field(default=default, metadata={"metavar": metavar, "help": meaning})


@dataclass(frozen=True)
class ClusterOptions:
    """Kubeflow fixes these values when a pipeline is compiled, so they cannot be parameters of a run."""

    image: str = _option("", "REF", "A container image with cdnet installed, as REPOSITORY@sha256:DIGEST.")
    volume: str | None = _option(None, "CLAIM", "A ReadWriteMany volume that every pod mounts at /data.")
    gpus: int | None = _option(1, "N", "GPUs on each pre-training node. With 0, no task uses a GPU.")
    nodes: int = _option(1, "N", "The number of pre-training nodes.")
    parallelism: int = _option(8, "N", "The most shards to run at once.")
    scratch_gb: int = _option(100, "GB", "The local disk that a task may fill with slides and features.")
    max_hours: float = _option(168, "HOURS", "The time limit of pre-training.")
    retry_policy: str | None = _option(
        None, "POLICY", "Always, OnFailure or OnError. Kubeflow Pipelines 2.17 refuses a pipeline that sets one."
    )
    pushgateway: str | None = _option(None, "URL", "The Pushgateway to which tasks send Prometheus metrics.")
