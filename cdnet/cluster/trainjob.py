"""The TrainJob that pre-training runs as. What all jobs share is in `manifests/runtime.yaml`."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cdnet.cluster import limits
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
CORES_PER_GPU = 8
GIB_PER_GPU = 16
_SPARE_DISK_GB = 20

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
    layout = JobLayout(**json.loads(os.environ[LAYOUT_VARIABLE]))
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
    slots = max(1, layout.gpus)
    resources = {
        "requests": {
            "cpu": str(CORES_PER_GPU * slots),
            "memory": f"{GIB_PER_GPU * slots}Gi",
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
            "numProcPerNode": processes or slots,
            "resourcesPerNode": resources,
        },
        "runtimePatches": [_volume_patch(layout.volume)] if layout.volume else [],
    }
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def _volume_patch(claim: str) -> dict[str, Any]:
    pod = {
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}],
        "containers": [{"name": NODE, "volumeMounts": [{"name": "data", "mountPath": MOUNT}]}],
    }
    jobs = [{"name": NODE, "template": {"spec": {"template": {"spec": pod}}}}]
    return {"manager": _MANAGER, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}
