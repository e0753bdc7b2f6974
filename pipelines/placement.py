"""Where a pipeline's tasks run, and with what."""

from dataclasses import dataclass
from typing import Any

from kfp import dsl, kubernetes

from cdnet.components import steps
from cdnet.errors import Refusal

MOUNT = "/data"


@dataclass(frozen=True)
class Cluster:
    """What Kubeflow fixes when a pipeline is compiled."""

    image: str = steps.IMAGE
    volume: str | None = None
    gpus: int | None = 1
    """On each pre-training node. None on one machine, whose tasks use what it has."""
    nodes: int = 1
    parallelism: int = 8
    retries: int = 2

    def __post_init__(self) -> None:
        for name, least in (("gpus", 0), ("nodes", 1), ("parallelism", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise Refusal(f"--{name} must be {least} or more.")

    @property
    def default_store(self) -> str:
        return f"{MOUNT}/cdnet-store" if self.volume else ""

    @property
    def training_gpus(self) -> int:
        """Over all nodes, as a parameter: negative if unknown."""
        return -1 if self.gpus is None else self.gpus * self.nodes

    def start(self, task: dsl.PipelineTask) -> Any:
        """Places a pipeline's first task."""
        return self.place(task)

    def place(self, task: dsl.PipelineTask, gpu: bool = False, heavy: bool = False) -> Any:
        """A `heavy` task reads many slides or features."""
        # Kubeflow's cache cannot see behind a URI. The store can, so it is the only cache.
        task.set_container_image(self.image).set_caching_options(False)
        if self.retries:
            task.set_retry(self.retries, backoff_duration="30s", backoff_factor=2, backoff_max_duration="600s")
        if gpu and self.gpus:
            task.set_accelerator_type("nvidia.com/gpu").set_accelerator_limit(1)
        if heavy:
            task.set_cpu_request("8").set_memory_request("16G")
            kubernetes.empty_dir_mount(task, "shm", "/dev/shm", medium="Memory", size_limit="8Gi")
        if self.volume:
            kubernetes.mount_pvc(task, self.volume, MOUNT)
        return task

    def place_launcher(self, task: dsl.PipelineTask) -> Any:
        """Places a task that pre-trains."""
        if self.gpus:
            task.set_accelerator_type("nvidia.com/gpu").set_accelerator_limit(self.gpus)
        return self.place(task, heavy=True)

    def fan_out(self, step: Any, listed: dsl.PipelineTask, gpu: bool = False) -> Any:
        """A heavy task of `step` for each item of the list that `listed` returns: none, if that is empty.

        The item is the step's one argument, as `kfp.local` gives a loop's body no other task's output.
        """
        (argument,) = step.component_spec.inputs
        with dsl.ParallelFor(listed.output, parallelism=self.parallelism) as item:
            return self.place(step(**{argument: item}), gpu, heavy=True)


LOCAL = Cluster(gpus=None, parallelism=1, retries=0)
"""For `kfp.local`, where a retry would only repeat a refusal."""
