"""The options that `cdnet submit` and `cdnet schedule` share."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from cdnet.cli.options import Config, Pairs, Project
from cdnet.cluster.options import ClusterOptions
from cdnet.wording import flag

if TYPE_CHECKING:
    from cdnet.cluster.kubeflow import Kubeflow

EXPERIMENT = "cdnet"

Host = Annotated[
    str, Option("--host", metavar="URL", envvar="KF_PIPELINES_ENDPOINT", help="The Kubeflow Pipelines API.")
]
Namespace = Annotated[str | None, Option("--namespace", metavar="NAME", help="Your profile, on multi-user Kubeflow.")]

_RUN_OPTIONS = {
    "slides": Annotated[list[str] | None, Option(metavar="SRC", help="Slides or a GDC manifest. Repeatable.")],
    "labels": Annotated[list[str] | None, Option(metavar="SHEET", help="The label sheet. Repeatable.")],
    "store": Annotated[str | None, Option(metavar="URI", help="A gs:// or s3:// prefix, or a folder on the volume.")],
    "encoder": Annotated[str | None, Option(metavar="NAME|URI", help="An encoder to use instead of pre-training one.")],
    "project": Project,
    "preset": Annotated[
        str | None, Option(metavar="NAME", help="tcga-lung (default), camelyon16, or tiny for a smoke test.")
    ],
    "config": Config,
    "pairs": Pairs,
    "shards": Annotated[int | None, Option(metavar="N", min=1, help="How many tasks share the slides.")],
    **{
        option.name: Annotated[option.type | None, Option(flag(option.name), **option.metadata)]  # type: ignore[operator]
        for option in fields(ClusterOptions)
    },
    "pipeline": Annotated[
        Path | None, Option("--pipeline", metavar="FILE.yaml", help="A compiled pipeline, in place of --image.")
    ],
    "parameters": Annotated[
        list[str] | None,
        Option("--parameter", metavar="NAME=VALUE", help="Any other parameter of the pipeline. Repeatable."),
    ],
    "namespace": Namespace,
    "experiment": Annotated[
        str | None, Option(metavar="NAME", help=f"The Kubeflow experiment. [default: {EXPERIMENT}]")
    ],
    "service_account": Annotated[
        str | None, Option(metavar="NAME", help="The tasks' service account, in place of Kubeflow's default.")
    ],
}
"""The options that describe a run. Each is None unless it is given, so that `schedule change` can keep the others."""


def with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Declares the options of a run to Typer, which passes them to the command's `**options`."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _RUN_OPTIONS.items()
    ]
    command.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    return command


def cluster_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `ClusterOptions` that were given."""
    given = {}
    for option in fields(ClusterOptions):
        value = options[option.name]
        if isinstance(value, list | tuple):
            # An empty text gives an empty list, with which `schedule change` clears the option.
            value = [text for text in value if text] if value else None
        if value is not None:
            given[option.name] = value
    return given


def connect(host: str, namespace: str | None) -> "Kubeflow":
    from cdnet.cluster.kubeflow import Kubeflow

    token = os.environ.get("CDNET_KUBEFLOW_TOKEN", "").strip()
    return Kubeflow(host.strip(), namespace, token or None)
