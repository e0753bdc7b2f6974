"""Settings for running on Slurm. None of them is in a key."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from cdnet.config.section import Names, Section

_NAME = re.compile(r"[\w.+@:,-]+", re.ASCII)
_OPTION = re.compile(r"""(?:--)?(?P<name>[a-z][a-z-]*)(?:=(?P<value>[^'"\\]+))?""")
_SET_BY_CDNET = {
    *("array", "chdir", "clusters", "error", "export", "job-name", "no-requeue", "ntasks", "ntasks-per-node"),
    *("open-mode", "output", "parsable", "quiet", "requeue", "signal", "test-only", "wait", "wrap"),
}
_SETTING_OF_OPTION = {
    "partition": "partition",
    "account": "account",
    "time": "hours",
    "cpus-per-task": "cores",
    "mem": "memory_gb",
    "gpus": "gpus",
    "gpus-per-node": "gpus",
    "gres": "gpus",
    "nodes": "nodes",
}


class SlurmSettings(Section):
    partition: str | None = None
    """Setting this runs the stages as Slurm jobs in that partition. `default` leaves the choice to the cluster."""
    gpu_partition: str | None = None
    """The partition for jobs with a GPU, if it is another."""
    account: str | None = None
    """The account that the jobs are charged to."""
    hours: float = Field(4.0, gt=0, le=8760)
    """Each job's time limit. A job that reaches it is queued again, and goes on from what it has stored."""
    cores: int = Field(8, ge=1)
    """A job's cores. Pre-training gets this many for each GPU."""
    memory_gb: int | None = Field(32, ge=1)
    """A job's memory, and pre-training's for each GPU. With null, the cluster decides."""
    gpus: int = Field(1, ge=0)
    """The GPUs on each node of pre-training. A job that tiles, embeds or evaluates gets one, or none if this is 0."""
    gpu_type: str | None = None
    """The kind of GPU, as `sinfo -o %G` names it, such as a100."""
    nodes: int = Field(1, ge=1)
    """The nodes that pre-train together."""
    shards: int = Field(4, ge=1, le=1000)
    """The most jobs that share the slides of one stage."""
    options: Names = ()
    """More of sbatch's long options for every job, such as [qos=long, exclusive]."""
    image: str | None = None
    """An Apptainer image with this version of cdnet, to run the jobs in. Default: the command's own Python."""
    folder: str = "~/.cdnet/slurm"
    """Where the jobs' scripts and logs go. The nodes must see it, and nobody else may be able to write to it."""

    @property
    def sbatch_options(self) -> dict[str, str | bool]:
        return dict(map(_parse_option, self.options))

    @field_validator("partition", "gpu_partition", "account", "gpu_type")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not _NAME.fullmatch(name):
            raise ValueError("a name in Slurm has only letters, digits and . _ + @ : , -")
        return name

    @field_validator("options")
    @classmethod
    def _are_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for name, _ in map(_parse_option, options):
            if name in _SETTING_OF_OPTION:
                raise ValueError(f"set slurm.{_SETTING_OF_OPTION[name]} in place of {name}")
            if name in _SET_BY_CDNET:
                raise ValueError(f"cdnet could not follow its jobs if {name} were changed")
        return options

    @model_validator(mode="after")
    def _has_a_partition(self) -> Self:
        """Otherwise a run that was meant for the cluster would load the login node."""
        changed = [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]
        if changed and not self.partition:
            raise ValueError(f"slurm.{changed[0]} has no effect until slurm.partition names a partition, or `default`")
        return self


def _parse_option(text: str) -> tuple[str, str | bool]:
    """Each option becomes a line of a script, so it may hold nothing that could end that line or its quoting."""
    found = _OPTION.fullmatch(text)
    if not found or not text.isprintable():
        raise ValueError("write each option as NAME or NAME=VALUE, with no quote, backslash or line break")
    return found["name"], found["value"] or True
