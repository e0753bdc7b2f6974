"""The TrainJob that pre-training runs as. What all jobs share is in `manifests/runtime.yaml`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from cdnet.cluster import limits
from cdnet.cluster.pods import PodSettings
from cdnet.errors import Refusal

GROUP = "trainer.kubeflow.org"
VERSION = "v1alpha1"
PLURAL = "trainjobs"
RUNTIME = "cdnet-pretrain"
NODE = "node"
"""Trainer's name for both the replicated job and its container."""

_MANAGER = "cdnet.io/launcher"
"""The owner of our patch to the runtime. Trainer's webhook takes only a name of the form DOMAIN/PATH."""

GPU = "nvidia.com/gpu"
MOUNT = "/data"
_SPARE_DISK_GB = 20

NEWS = "The TrainJob"
"""The start of each line that the launching task logs about its job's state. `--follow` passes those lines on."""

LAYOUT_VARIABLE = "CDNET_TRAINJOB"
POD_VARIABLES = {
    "CDNET_POD_NAMESPACE": "metadata.namespace",
    "CDNET_POD_NAME": "metadata.name",
    "CDNET_POD_UID": "metadata.uid",
}
"""The pipeline gives the launching task its `JobLayout` as JSON, and the fields of its `Pod`, in these variables."""

_KUBEFLOW_POD_VARIABLE = "KFP_POD_NAME"
"""A Kubeflow server sets this variable in every task's pod, and `kfp.local` does not."""


@dataclass(frozen=True)
class JobLayout:
    image: str
    nodes: int
    gpus: int
    """The number of GPUs on each node."""
    volume: str | None
    max_hours: float
    pod: PodSettings = field(default_factory=PodSettings)
    """The settings of each node, whose cores and memory are for all of its GPUs."""

    def __post_init__(self) -> None:
        limits.check_length("--image", self.image, limits.IMAGE_BYTES)


@dataclass(frozen=True)
class Pod:
    namespace: str
    name: str
    uid: str


def from_environment() -> tuple[JobLayout, Pod] | None:
    """Returns the TrainJob's layout and the pod that will own it, or None if this process is to train in place.

    A compiled pipeline that runs under `kfp.local` has a layout but no pod, so it trains in place.
    """
    in_pod = any(name in os.environ for name in (*POD_VARIABLES, _KUBEFLOW_POD_VARIABLE))
    if LAYOUT_VARIABLE not in os.environ or not in_pod:
        return None
    missing = [name for name in POD_VARIABLES if not os.environ.get(name)]
    if missing:
        raise Refusal(
            f"The pretrain task cannot start its TrainJob, because its pod lacks {', '.join(missing)}. "
            "Compile the pipeline again, and submit the whole file to Kubeflow Pipelines 2.17 or later."
        )
    layout = TypeAdapter(JobLayout).validate_json(os.environ[LAYOUT_VARIABLE])
    return layout, Pod(*(os.environ[name] for name in POD_VARIABLES))


def manifest(
    name: str,
    layout: JobLayout,
    command: Sequence[str],
    seconds: float,
    disk_bytes: int = 0,
    processes: int | None = None,
) -> dict[str, Any]:
    """Returns a TrainJob that may last `seconds`, and whose nodes each download `disk_bytes`."""
    processes = processes or max(1, layout.gpus)
    resources = {
        "requests": {
            "cpu": str(layout.pod.cores),
            "memory": layout.pod.memory,
            "ephemeral-storage": f"{math.ceil(disk_bytes / 1e9) + _SPARE_DISK_GB}G",
        },
        "limits": {GPU: str(layout.gpus)} if layout.gpus else {},
    }
    spec = {
        "runtimeRef": {"apiGroup": GROUP, "kind": "TrainingRuntime", "name": RUNTIME},
        "activeDeadlineSeconds": math.ceil(seconds),
        "trainer": {
            "image": layout.image,
            "command": list(command),
            "numNodes": layout.nodes,
            "numProcPerNode": processes,
            "resourcesPerNode": resources,
            "env": _environment(layout.pod, processes),  # Trainer's webhook refuses variables in a patch
        },
        "runtimePatches": _patches(layout),
    }
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def _environment(pod: PodSettings, processes: int) -> list[dict[str, Any]]:
    plain = [{"name": name, "value": value} for name, value in pod.variables(processes).items()]
    secret = [{"name": name, "valueFrom": {"secretKeyRef": reference}} for name, reference in pod.secrets.items()]
    return [*plain, *secret]


def _patches(layout: JobLayout) -> list[dict[str, Any]]:
    """Returns the changes to the runtime's pod. Labels are added to the runtime's, and tolerations replace its own."""
    pod: dict[str, Any] = {}
    if layout.volume:
        pod["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": layout.volume}}]
        pod["containers"] = [{"name": NODE, "volumeMounts": [{"name": "data", "mountPath": MOUNT}]}]
    if layout.pod.node_selector:
        pod["nodeSelector"] = layout.pod.node_selector
    if layout.pod.tolerations:
        pod["tolerations"] = layout.pod.tolerations
    if not pod:
        return []
    jobs = [{"name": NODE, "template": {"spec": {"template": {"spec": pod}}}}]
    return [{"manager": _MANAGER, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}]
