"""Submitting jobs with submitit, in this Python or in an Apptainer image."""

import csv
import io
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from cdnet.config.slurm import SlurmSettings
from cdnet.errors import Refusal
from cdnet.executors.slurm import client, job
from cdnet.executors.slurm.resources import gpus_per_node, sbatch_options
from cdnet.graph.stage import Resources
from cdnet.store.uris import absolute, is_bucket

_STRAGGLER_SECONDS = 300
"""How long a job's nodes go on after the first has ended. One of them may still be storing the encoder."""


def submit(
    orders: Sequence[job.Order], name: str, resources: Resources, settings: SlurmSettings, folder: Path, store: str
) -> list[submitit.Job[None]]:
    """Submits a job for each order. Several become one job array."""
    options = sbatch_options(settings, resources)
    has_gpus = gpus_per_node(settings, resources) > 0
    executor = submitit.SlurmExecutor(folder, python=shlex.join(python_command(settings, has_gpus, folder, store)))
    executor.update_parameters(
        job_name=name,
        nodes=options.pop("nodes"),
        time=options.pop("time"),
        additional_parameters=options,
        wckey=None,  # A cluster that tracks these keys refuses submitit's own.
        stderr_to_stdout=True,
        # A node may show its GPUs to a job that was given none.
        setup=None if has_gpus else ["export CUDA_VISIBLE_DEVICES="],
        srun_args=[
            f"--cpus-per-task={options['cpus-per-task']}",  # In Slurm 22.05, srun does not inherit this.
            "--kill-on-bad-exit=0",
            f"--wait={_STRAGGLER_SECONDS}",
        ],
    )
    try:
        with client.clean_environment():
            return executor.map_array(job.main, orders)
    except (FailedJobError, FailedSubmissionError) as error:
        raise Refusal(f"Slurm did not accept the jobs {name}: {error}") from None


def python_command(settings: SlurmSettings, has_gpus: bool, folder: Path, store: str) -> list[str]:
    """Returns the command that starts Python on a node. It imports nothing from the working folder."""
    if not settings.image:
        return [sys.executable, "-P"]
    command = ["apptainer", "exec", *(["--nv"] if has_gpus else [])]
    for path in [str(folder)] if is_bucket(store) else [str(folder), store]:
        command += ["--mount", _as_csv(["type=bind", f"source={path}", f"destination={path}"])]
    # Apptainer shows the home folder and passes on PYTHONPATH. With -I, neither can replace the image's packages.
    return [*command, absolute(settings.image), "python3", "-I"]


def require_image(settings: SlurmSettings) -> None:
    if settings.image and not Path(absolute(settings.image)).exists():
        raise Refusal(f"slurm.image is {settings.image}, which is no file. Make one with `apptainer build`.")


def _as_csv(fields: list[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(fields)
    return text.getvalue().removesuffix("\r\n")
