"""`cdnet submit`."""

import json
import shlex
import time
from typing import Annotated, Any

import typer
from typer import Option

from cdnet.cli import remote, schedule
from cdnet.cli.options import Json
from cdnet.errors import Refusal

_UNREACHABLE_STATUS = 3

app = typer.Typer()
app.add_typer(schedule.app, name="schedule")


@app.command()
@remote.with_run_options
def submit(
    host: remote.Host,
    follow: Annotated[bool, Option("--follow", help="Wait for the run, and fail if it does.")] = False,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The run's name in Kubeflow.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Start a run on Kubeflow."""
    from cdnet.cluster.kubeflow import RunSpec, RunUnreachable
    from cdnet.pipelines.submission import package_of, parameters_of
    from cdnet.terminal import Terminal

    terminal = Terminal()
    package = package_of(options["pipeline"], remote.cluster_options(options), terminal)
    parameters, _ = parameters_of(package, options, earlier={})
    kubeflow = remote.connect(host, options["namespace"])
    spec = RunSpec(
        name=name or f"{package.name} {time.strftime('%Y-%m-%d %H:%M:%S')}",
        version=kubeflow.upload(package, terminal),
        parameters=parameters,
        experiment=options["experiment"] or remote.EXPERIMENT,
        service_account=options["service_account"],
    )
    run_id = kubeflow.start(spec)
    url = kubeflow.link(run_id)
    terminal.say(f"Started {url}")

    result = {"kubeflow_run": run_id, "url": url, "pipeline_version": package.version}
    try:
        if not follow:
            return
        result["state"], reason = kubeflow.follow(run_id, terminal)
    except KeyboardInterrupt:
        terminal.say("Stopped following. The run goes on until it ends or you terminate it in Kubeflow.", "yellow")
        raise
    except RunUnreachable as error:
        terminal.say(str(error), "yellow")
        raise typer.Exit(_UNREACHABLE_STATUS) from None
    finally:
        typer.echo(json.dumps(result) if as_json else run_id)

    if result["state"] != "SUCCEEDED":
        raise Refusal("\n".join([f"The run ended {result['state']}.", *reason.splitlines(), f"See {url}"]))
    terminal.say("The run succeeded.", "green")
    store = parameters.get("store", package.default("store"))
    if store:
        option = f"--store {shlex.quote(store)}"
        terminal.say(f"`cdnet runs {option}` lists it, and `cdnet runs show RUN {option}` gives its results.")
