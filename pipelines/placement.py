"""Gives each task of a pipeline its image, resources, nodes, variables, volumes, time limit and retries."""

import json
import math
import re
import shlex
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from kfp import dsl, kubernetes

from cdnet.cluster import pods, trainjob
from cdnet.cluster.options import ClusterOptions
from cdnet.components import SETTINGS_VARIABLE, steps
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.store.scratch import SCRATCH_VARIABLE
from cdnet.wording import flag

_RETRY_POLICIES = ("Always", "OnFailure", "OnError")
_RETRY_HOURS = 30 * 24
_USER = 1000
"""The user of the image and of the TrainJob's nodes."""
_MINIMUMS = {
    "gpus": 0,
    "nodes": 1,
    "parallelism": 1,
    "cores": 1,
    "cores_per_gpu": 1,
    "memory_gib": 1,
    "scratch_gb": 1,
    "max_hours": 0.01,
    "task_hours": 0.01,
}


@dataclass(frozen=True)
class Cluster(ClusterOptions):
    """The cluster that a pipeline is compiled for. If `gpus` is None, it is one machine whose tasks use what it has."""

    image: str = steps.IMAGE
    retries: int = 2

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value < 1e5:
                raise Refusal(f"{flag(name)} must be {minimum} or more and under 100,000, not {value}.")
        if not re.fullmatch(r"\w[\w.:/-]*(@sha256:[0-9a-f]{64})?", self.image):
            raise Refusal(f"--image {self.image!r} is not an image's name, such as REPOSITORY@sha256:DIGEST.")
        if self.volume is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", self.volume):
            raise Refusal(f"--volume {self.volume!r} is not the name of a PersistentVolumeClaim.")
        if self.retry_policy not in (None, *_RETRY_POLICIES):
            raise Refusal(f"--retry-policy is one of {', '.join(_RETRY_POLICIES)}, not {self.retry_policy!r}.")
        load_settings(pairs=self._settings)
        pods.check(self)

    @property
    def _settings(self) -> list[str]:
        """The settings that follow from these options, as KEY=VALUE pairs."""
        return [f"monitoring.pushgateway={self.pushgateway}"] if self.pushgateway else []

    @property
    def image_warning(self) -> str | None:
        if "@" in self.image:
            return None
        return f"The image {self.image} is not pinned, so tasks may run different code. Give REPOSITORY@sha256:DIGEST."

    @property
    def default_store(self) -> str:
        return f"{trainjob.MOUNT}/cdnet-store" if self.volume else ""

    @property
    def training_gpus(self) -> int:
        """The number of GPUs over all pre-training nodes, or -1 if the tasks use whatever the machine has."""
        return -1 if self.gpus is None else self.gpus * self.nodes

    def start(self, task: dsl.PipelineTask) -> Any:
        """Places a pipeline's first task. On a cluster, the image's version is checked before it."""
        if self.gpus is not None:
            check = steps.check_image(version=version("cdnet"))
            task.after(self._configure(check, pods.small(self), self.task_hours))
        if self._settings:
            task.set_env_variable(SETTINGS_VARIABLE, shlex.join(self._settings))
        return self.place(task)

    def place(self, task: dsl.PipelineTask, gpu: bool = False, heavy: bool = False, extra_hours: float = 0) -> Any:
        """Places a task. A `heavy` task reads many slides or features, so it gets more cores, memory and disk."""
        gpus = 1 if gpu and self.gpus else 0
        hours = self.task_hours + extra_hours
        self._configure(task, pods.large(self, gpus) if heavy or gpus else pods.small(self), hours)
        if self.retries:
            # Argo counts this from the first attempt's start. After it, no retry begins, and one under way is killed.
            window = f"{math.ceil(hours) + _RETRY_HOURS}h"
            task.set_retry(self.retries, "30s", backoff_max_duration=window, policy=self.retry_policy)
        if gpus:
            task.set_accelerator_type(trainjob.GPU).set_accelerator_limit(gpus)
        if heavy:
            kubernetes.empty_dir_mount(task, "shm", "/dev/shm", medium="Memory", size_limit="8Gi")
            kubernetes.empty_dir_mount(task, "scratch", "/tmp", size_limit=f"{self.scratch_gb}G")
        if self.volume:
            kubernetes.mount_pvc(task, self.volume, trainjob.MOUNT)
        kubernetes.add_pod_annotation(task, "cluster-autoscaler.kubernetes.io/safe-to-evict", "false")
        return task

    def place_launcher(self, task: dsl.PipelineTask) -> Any:
        """Places a task that pre-trains. On a cluster it launches a TrainJob, and holds no GPU itself."""
        if self.gpus is not None:
            node = pods.large(self, self.gpus)
            layout = trainjob.JobLayout(self.image, self.nodes, self.gpus, self.volume, self.max_hours, node)
            task.set_env_variable(trainjob.LAYOUT_VARIABLE, json.dumps(asdict(layout)))
            for name, field in trainjob.POD_VARIABLES.items():
                kubernetes.use_field_path_as_env(task, name, field)
        # The launcher stops its job after --max-hours, and must outlast that to say so.
        return self.place(task, extra_hours=self.max_hours)

    def fan_out(self, step: Any, listed: dsl.PipelineTask, gpu: bool = False) -> Any:
        """For a pipeline of your own: places a heavy task of `step` for each item that the task `listed` returns.

        The item is the step's one argument, as `kfp.local` gives a loop's body no other task's output.
        """
        (argument,) = step.component_spec.inputs
        with dsl.ParallelFor(listed.output, parallelism=self.parallelism) as item:
            return self.place(step(**{argument: item}), gpu, heavy=True)

    def _configure(self, task: dsl.PipelineTask, pod: pods.PodSettings, hours: float) -> dsl.PipelineTask:
        # Kubeflow's cache cannot tell that the files behind a URI have changed, so the store is the only cache.
        task.set_container_image(self.image).set_caching_options(False)
        if self.gpus is None:
            return task
        task.set_cpu_request(str(pod.cores)).set_memory_request(pod.memory)
        # Kubeflow sets all else that the `restricted` security standard asks for.
        kubernetes.set_security_context(task, run_as_user=_USER, run_as_non_root=True)
        kubernetes.set_timeout(task, math.ceil(3600 * hours))
        for key, value in pod.node_selector.items():
            kubernetes.add_node_selector(task, key, value)
        for toleration in pod.tolerations:
            kubernetes.add_toleration(task, **toleration)
        for name, value in (pod.variables() | {SCRATCH_VARIABLE: str(self.scratch_gb)}).items():
            task.set_env_variable(name, value)
        for name, secret in pod.secrets.items():
            kubernetes.use_secret_as_env(task, secret["name"], {secret["key"]: name})
        return task


LOCAL = Cluster(gpus=None, parallelism=1, retries=0)
"""The placement for `kfp.local`. It has no retries, since they would only repeat a refusal."""
