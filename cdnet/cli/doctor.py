"""`cdnet doctor`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from cdnet.cli.options import Config, Json, Pairs, Preset, Store
from cdnet.config import DEFAULT_PRESET, DEFAULT_STORE
from cdnet.errors import Refusal

app = typer.Typer()

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@app.command()
def doctor(
    slides: Annotated[list[str] | None, Option(metavar="SRC", help="Slides to list and try. Repeatable.")] = None,
    store: Store = DEFAULT_STORE,
    gpus: Annotated[int, Option(min=0, metavar="N", help="Fail with fewer GPUs than this.")] = 0,
    namespace: Annotated[str | None, Option(metavar="NAME", help="Check the right to run TrainJobs there.")] = None,
    account: Annotated[str | None, Option(metavar="NAME", help="Check that as this service account.")] = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Check the GPUs, decoders, store, slides and cluster rights before a long run."""
    from cdnet.config.settings import load_settings
    from cdnet.operations.doctor import access, examine, machine
    from cdnet.wording import printable

    if account and not namespace:
        raise Refusal("--account needs --namespace.")
    settings = load_settings(preset, config, pairs or ())
    checks = {
        "gpus": lambda: machine.gpus(gpus),
        "decoders": lambda: machine.decoders(settings),
        "scratch": lambda: machine.scratch(settings),
        "store": lambda: access.store(store),
    }
    if slides:
        checks["slides"] = lambda: access.slides(slides, store, settings)
    if settings.slurm.partition:
        checks["slurm"] = lambda: access.slurm(settings)
    if namespace:
        checks["cluster"] = lambda: access.cluster(namespace, account)
    findings = []
    for name, check in checks.items():
        with redirect_stdout(sys.stderr):
            findings.append(finding := examine(name, check))
        status = typer.style(f"{finding.status:<8}", fg=_COLOURS[finding.status])
        typer.echo(f"{name:<9} {status} {printable(finding.text)}", err=as_json)
    if as_json:
        typer.echo(json.dumps({"checks": [asdict(finding) for finding in findings]}))
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)
