"""The TrainJob that pre-training runs as. What all jobs share is in `manifests/runtime.yaml`."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cdnet.cluster import limits

GROUP, VERSION, PLURAL = "trainer.kubeflow.org", "v1alpha1", "trainjobs"
RUNTIME = "cdnet-pretrain"
NODE = "node"
"""Trainer's name for both the replicated job and its container."""

_MANAGER = "cdnet.io/launcher"
"""The owner of our patch to the runtime. Trainer's webhook takes only a name of the form DOMAIN/PATH."""

GPU = "nvidia.com/gpu"
MOUNT = "/data"
CORES_A_GPU, GIB_A_GPU = 8, 16
_SPARE_DISK_GB = 20

LAYOUT_VARIABLE = "CDNET_TRAINJOB"
POD_VARIABLES = {
    "CDNET_POD_NAMESPACE": "metadata.namespace",
    "CDNET_POD_NAME": "metadata.name",
    "CDNET_POD_UID": "metadata.uid",
}
"""What the pipeline tells the launching task: the layout as JSON, and the fields of its `Pod`."""


@dataclass(frozen=True)
class JobLayout:
    image: str
    nodes: int
    gpus: int
    """On each node."""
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
    """None outside a cluster, where even a compiled pipeline's task has no pod."""
    if not all(name in os.environ for name in (LAYOUT_VARIABLE, *POD_VARIABLES)):
        return None
    return JobLayout(**json.loads(os.environ[LAYOUT_VARIABLE])), Pod(*(os.environ[name] for name in POD_VARIABLES))


def manifest(
    name: str,
    layout: JobLayout,
    command: Sequence[str],
    seconds: float,
    disk_bytes: int = 0,
    processes: int | None = None,
) -> dict[str, Any]:
    """A job that may last `seconds`, and whose nodes each fetch `disk_bytes`."""
    share = max(1, layout.gpus)
    resources = {
        "requests": {
            "cpu": str(CORES_A_GPU * share),
            "memory": f"{GIB_A_GPU * share}Gi",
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
            "numProcPerNode": processes or share,
            "resourcesPerNode": resources,
        },
        "runtimePatches": [_mounting(layout.volume)] if layout.volume else [],
    }
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def _mounting(claim: str) -> dict[str, Any]:
    pod = {
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}],
        "containers": [{"name": NODE, "volumeMounts": [{"name": "data", "mountPath": MOUNT}]}],
    }
    jobs = [{"name": NODE, "template": {"spec": {"template": {"spec": pod}}}}]
    return {"manager": _MANAGER, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}
