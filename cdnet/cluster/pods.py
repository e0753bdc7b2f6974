"""What each pod is given. The pipeline's tasks and the TrainJob's nodes get it from the same cluster options."""

from dataclasses import dataclass, field, replace

from cdnet.cluster import limits, syntax
from cdnet.cluster.options import ClusterOptions
from cdnet.parallel import CORES_VARIABLE, WORKER_CORES_VARIABLE

_SMALL_SHARE = 4
"""A small task asks for --memory-gib divided by this."""
_MOST_COMPILERS = 32
"""PyTorch's own limit on the processes that compile kernels."""


@dataclass(frozen=True)
class PodSettings:
    """The cores and memory are requests. There are no limits, so a pod is never throttled while its node is idle."""

    cores: int = ClusterOptions.cores
    memory: str = f"{ClusterOptions.memory_gib}Gi"
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[dict[str, str]] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each variable, the `name` of a Secret and a `key` in it. Only the kubelet reads the value."""

    def variables(self, processes: int = 1) -> dict[str, str]:
        """Returns the variables that are not secret, for a pod whose cores this many processes share.

        Libraries size their thread pools by the node's cores when they load, so the pod's share must be set first.
        """
        threads = max(1, self.cores // processes)
        sizes = {
            CORES_VARIABLE: self.cores,
            "OMP_NUM_THREADS": threads,  # PyTorch, NumPy and Arrow
            "OPENCV_FOR_THREADS_NUM": threads,
            "TORCHINDUCTOR_COMPILE_THREADS": min(threads, _MOST_COMPILERS),
        }
        return {name: str(size) for name, size in sizes.items() if name not in self.secrets} | self.env


def large(options: ClusterOptions, gpus: int) -> PodSettings:
    """Returns the settings of a pod that reads slides, features or packs, and has this many GPUs."""
    env, secrets = syntax.variables(options.env or [], options.secret or [])
    cores = options.cores
    labels = syntax.labels("--node-selector", options.node_selector or [])
    tolerations = syntax.tolerations("--toleration", options.toleration or [])
    if gpus:
        cores = gpus * (options.cores_per_gpu or options.cores)
        labels |= syntax.labels("--gpu-node-selector", options.gpu_node_selector or [])
        tolerations += syntax.tolerations("--gpu-toleration", options.gpu_toleration or [])
    memory = f"{max(1, gpus) * options.memory_gib}Gi"
    return PodSettings(cores, memory, labels, tolerations, env, secrets)


def small(options: ClusterOptions) -> PodSettings:
    """Returns the settings of any other pod. It is told the large pods' cores, to estimate how long they will take."""
    pod = large(options, gpus=0)
    memory = f"{options.memory_gib * 1024 // _SMALL_SHARE}Mi"
    return replace(pod, cores=1, memory=memory, env=pod.env | {WORKER_CORES_VARIABLE: str(pod.cores)})


def check(options: ClusterOptions) -> None:
    """Refuses options that Kubernetes or Trainer would refuse, perhaps only hours into a run."""
    large(options, gpus=1)
    lists = [value for value in vars(options).values() if isinstance(value, list)]
    limits.check_pod_entries([entry for entries in lists for entry in entries])
