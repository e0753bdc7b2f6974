"""`cdnet submit`."""

import json
import time
from typing import Annotated

import typer
from typer import Option

from cdnet.cli import remote, schedule
from cdnet.cli.options import Config, Json, Pairs, Project
from cdnet.errors import Refusal

_LOST_SIGHT_STATUS = 3

app = typer.Typer()
app.add_typer(schedule.app, name="schedule")


@app.command()
def submit(
    context: typer.Context,
    host: remote.Host,
    slides: remote.Slides = None,
    labels: remote.Labels = None,
    store: remote.Store = None,
    follow: Annotated[bool, Option("--follow", help="Wait for the run, and fail if it does.")] = False,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="The run's name in Kubeflow.")] = None,
    encoder: remote.Encoder = None,
    project: Project = None,
    preset: remote.Preset = None,
    config: Config = None,
    pairs: Pairs = None,
    shards: remote.Shards = None,
    image: remote.Image = None,
    volume: remote.Volume = None,
    gpus: remote.Gpus = None,
    nodes: remote.Nodes = None,
    parallelism: remote.Parallelism = None,
    scratch_gb: remote.ScratchGb = None,
    max_hours: remote.MaxHours = None,
    retry_policy: remote.RetryPolicy = None,
    pushgateway: remote.Gateway = None,
    pipeline: remote.Pipeline = None,
    parameters: remote.Parameters = None,
    namespace: remote.Namespace = None,
    experiment: remote.Experiment = None,
    service_account: remote.Account = None,
    as_json: Json = False,
) -> None:
    """Start a run on Kubeflow."""
    from cdnet.cli.terminal import Terminal
    from cdnet.cluster.kubeflow import Launch, RunUnreachable
    from cdnet.pipelines.submission import package_of, parameters_of

    terminal = Terminal()
    package = package_of(pipeline, remote.cluster_options(context.params), terminal)
    given, _ = parameters_of(package, context.params, {})
    kubeflow = remote.connect(host, namespace)
    version = kubeflow.upload(package, terminal)
    name = name or f"{package.name} {time.strftime('%Y-%m-%d %H:%M:%S')}"
    run_id = kubeflow.start(Launch(name, version, given, experiment or remote.EXPERIMENT, service_account))
    terminal.say(f"Started {kubeflow.link(run_id)}")

    result = {"kubeflow_run": run_id, "url": kubeflow.link(run_id), "pipeline_version": package.version}
    try:
        state, trouble = kubeflow.follow(run_id, terminal) if follow else (None, "")
        result |= {"state": state} if state else {}
    except KeyboardInterrupt:
        terminal.say("No longer following. The run goes on, until it ends or is terminated in Kubeflow.", "yellow")
        raise
    except RunUnreachable as error:
        terminal.say(str(error), "yellow")
        raise typer.Exit(_LOST_SIGHT_STATUS) from None
    finally:
        typer.echo(json.dumps(result) if as_json else run_id)
    if state == "SUCCEEDED":
        terminal.say("The run succeeded.", "green")
    elif state:
        raise Refusal("\n".join(filter(None, [f"The run ended {state}.", trouble, f"See {result['url']}"])))
