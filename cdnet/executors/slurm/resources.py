"""What each kind of job asks Slurm for, and whether the cluster can give it."""

import math

from cdnet.config.slurm import SlurmSettings
from cdnet.errors import Refusal
from cdnet.executors.slurm import client
from cdnet.graph.stage import Resources

_WARNING_SECONDS = 300
"""How long before its time limit a job is told to stop, so that it can write a checkpoint."""
_JOBS: dict[Resources, str] = {
    "cpu": "packing and predicting",
    "gpu": "tiling and embedding",
    "launcher": "pre-training",
}


def gpus_per_node(settings: SlurmSettings, resources: Resources) -> int:
    return {"launcher": settings.gpus, "gpu": min(1, settings.gpus)}.get(resources, 0)


def sbatch_options(settings: SlurmSettings, resources: Resources) -> dict[str, str | int]:
    """Returns sbatch's long options for a job of a stage with these resources."""
    gpus = gpus_per_node(settings, resources)
    shares = max(1, gpus)
    minutes = math.ceil(settings.hours * 60)
    partition = (settings.gpu_partition if gpus else None) or settings.partition
    options = {
        "partition": None if partition == "default" else partition,  # Slurm reserves that name.
        "account": settings.account,
        "time": minutes,
        "nodes": settings.nodes if resources == "launcher" else 1,
        "ntasks-per-node": 1,
        "cpus-per-task": settings.cores * shares,
        "mem": settings.memory_gb and f"{settings.memory_gb * shares}G",
        "gres": ":".join(filter(None, ["gpu", settings.gpu_type, str(gpus)])) if gpus else None,
        # Preemption and scancel send SIGTERM too, so a job has one way to stop.
        "signal": f"TERM@{min(_WARNING_SECONDS, minutes * 60 // 5)}",
        "requeue": True,
    }
    return {name: value for name, value in options.items() if value is not None} | settings.sbatch_options


def check_with_slurm(settings: SlurmSettings) -> None:
    """Asks Slurm whether it would accept each kind of job. Nothing is submitted."""
    for resources, work in _JOBS.items():
        options = sbatch_options(settings, resources)
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        try:
            client.call("sbatch", "--test-only", *words, "--wrap=true")
        except client.CommandFailed as failure:
            hint = " Without GPUs, set slurm.gpus=0." if "gres" in options else ""
            raise Refusal(
                f"Slurm would not accept a job for {work}: {failure}.\n"
                f"The slurm settings ask for: {' '.join(words)}\n"
                f"`sinfo -o '%P %D %c %m %G %l'` lists what each partition has.{hint}"
            ) from None
