"""From the arguments of a Python function or a command to a request, and from that to its result."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cdnet.config import DEFAULT_PRESET, DEFAULT_STORE
from cdnet.config.settings import Settings, flatten, load_settings
from cdnet.config.variants import Vary, variants_of
from cdnet.config.written import write_pair
from cdnet.errors import Refusal, TooManyFailures
from cdnet.events import Listener
from cdnet.executors import local
from cdnet.graph import history
from cdnet.graph.order import Command
from cdnet.operations.dry_run import dry_run
from cdnet.operations.saving import save_results
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.stages.deliver import open_out
from cdnet.store.uris import is_bucket, local_path
from cdnet.wording import flag

_SEVERAL = ("slides", "labels", "encoder")
"""The inputs that take one value or a list."""


def make_request(
    command: Command,
    *,
    preset: str = DEFAULT_PRESET,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | Iterable[str] = (),
    vary: Vary = (),
    **inputs: Any,
) -> Request:
    """`inputs` are fields of the request, named as the options are."""
    if isinstance(settings, Mapping):
        settings = [write_pair(key, value) for key, value in flatten(settings)]
    pairs = list(settings)

    def load(more: Sequence[str]) -> Settings:
        return load_settings(preset, Path(config) if config else None, [*pairs, *more])

    loaded = load([])
    fields: dict[str, Any] = {"store": DEFAULT_STORE, "variants": variants_of(vary, load)}
    for name, value in inputs.items():
        if value is None:
            continue
        if name in _SEVERAL:
            values = [value] if isinstance(value, str | os.PathLike) else value
            fields[name] = [os.fspath(uri) for uri in values]
            is_empty = "" in fields[name]
        else:
            fields[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
            is_empty = value == "" and name != "project"
        if is_empty:
            raise Refusal(f"`{name}` ({flag(name)}) is empty.")
    return Request(command, settings=loaded, encoders=fields.pop("encoder", ()), **fields)


def carry_out(request: Request, listener: Listener, dry: bool = False, out: str | None = None) -> dict[str, Any]:
    """Runs the command's stages here or on Slurm, and returns what `--json` prints. `out` is as for `--out`."""
    require_slides(request)
    execute = local.execute
    if (slurm := request.settings.slurm).partition:
        from cdnet.executors.slurm import executor

        executor.check(slurm)
        execute = executor.execute
        request = replace(request, shards=slurm.shards, gpus=slurm.gpus * slurm.nodes)
    folder = None if out is None else open_out(out, request.goal, request.store, dry)
    if folder and request.goal == "predict":  # Its last stage writes the folder, on a cluster too.
        request, folder = replace(request, settings=request.settings.with_out(folder.uri)), None
    run = prepare(request, listener, dry)
    if dry:
        return dry_run(run)
    try:
        execute(run)
    except TooManyFailures as error:
        error.result = run.result(*history.children(run))
        if folder and request.goal == "tile":  # The gallery shows which slides failed.
            error.result |= save_results(run, folder)
        raise
    return run.result(*history.children(run)) | (save_results(run, folder) if folder else {})


def require_slides(request: Request) -> None:
    if not (request.slides or request.features):
        raise Refusal("`slides` (--slides) is empty.")


def output_folder(out: str) -> Path:
    """Returns the folder that `--out` names, which need not exist yet."""
    if not out or is_bucket(out) or local_path(out).is_file():
        raise Refusal(f"--out must be a folder on this machine, not {out!r}.")
    return local_path(out)
