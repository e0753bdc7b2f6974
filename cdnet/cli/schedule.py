"""`cdnet schedule`. Its imports are inside the commands because they load kfp."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cdnet.cli import remote
from cdnet.cli.options import Json
from cdnet.errors import Refusal

if TYPE_CHECKING:
    from cdnet.cluster.schedules import Choices, Schedule
    from cdnet.config.retraining import RetrainingSettings

app = typer.Typer(help="Retrain on Kubeflow at set times.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, Argument(metavar="NAME", help="The schedule's name.")]


@app.command("change", help="Change the options that are given, and keep the others.")
@app.command("create", help="Create a schedule.")
@remote.with_run_options
def create_or_change(
    context: typer.Context,
    name: Name,
    host: remote.Host,
    cron: Annotated[str | None, Option(metavar="'M H D M W'", help="'0 2 * * MON' is Mondays at 02:00.")] = None,
    timezone: Annotated[
        str | None, Option(metavar="ZONE", help="The time zone of --cron. [default: this machine's]")
    ] = None,
    cluster_timezone: Annotated[
        str | None, Option(metavar="ZONE", help="Kubeflow's cronScheduleTimezone. [default: UTC]")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    from cdnet.cluster import schedules
    from cdnet.cluster.cron import Timetable, longest_gap, zone_named
    from cdnet.cluster.kubeflow import RunSpec
    from cdnet.pipelines.submission import package_of, parameters_of
    from cdnet.terminal import Terminal
    from cdnet.wording import printable

    terminal = Terminal()
    kubeflow = remote.connect(host, options["namespace"])
    old = None
    if context.info_name == "change":
        old = schedules.find(kubeflow, name)
    elif name in schedules.by_name(kubeflow):
        raise Refusal(f"There is already a schedule named {name!r}. Use `cdnet schedule change`.")
    elif not cron:
        raise Refusal("--cron is needed, such as --cron '0 2 * * *' for every night at 02:00.")

    now = datetime.now(UTC)
    choices = _choices(context.params, old)
    timetable = Timetable(choices.cron, zone_named(choices.timezone), zone_named(choices.cluster_timezone))
    kubeflow_cron = timetable.for_kubeflow(now)

    if old and not (options["pipeline"] or remote.cluster_options(options)):
        kept_version = old.spec.version
        package = kubeflow.download(kept_version)
    else:
        kept_version = None
        package = package_of(options["pipeline"], choices.cluster, terminal)

    earlier = old.spec.parameters if old else {}
    parameters, settings = parameters_of(package, options, earlier, longest_gap(kubeflow_cron, now))
    version = schedules.version_for(kubeflow, package, choices, kept_version, terminal)
    account = options["service_account"] or (old.spec.service_account if old else None)
    new = schedules.Schedule(RunSpec(name, version, parameters, choices.experiment, account), choices, kubeflow_cron)
    if old:
        new.enabled = old.enabled
    kubeflow.create_recurring_run(new.spec, new.cron, choices.as_description(), new.enabled)
    if old:
        schedules.remove(kubeflow, old)  # last, so that a failure never leaves the name with no schedule

    if timetable.drifts(now):
        terminal.say(
            f"Kubeflow keeps time in {choices.cluster_timezone}, so the runs will move when the clocks change. "
            f"Run `cdnet schedule change {name}` then, to move them back.",
            "yellow",
        )
    if package.takes("encoder") and not parameters.get("encoder"):
        terminal.say(_describe_policy(settings.retrain))
    typer.echo(json.dumps(new.as_dict()) if as_json else printable(new.as_line()))


@app.command("list")
def list_(host: remote.Host, namespace: remote.Namespace = None, as_json: Json = False) -> None:
    """Show the schedules, and when each runs next."""
    from cdnet.cluster import schedules
    from cdnet.wording import printable

    found = schedules.by_name(remote.connect(host, namespace)).values()
    if as_json:
        typer.echo(json.dumps({"schedules": [schedule.as_dict() for schedule in found]}))
    else:
        lines = "\n".join(schedule.as_line() for schedule in found)
        typer.echo(printable(lines) or "There are no schedules.")


@app.command("resume", help="Start runs again.")
@app.command("pause", help="Start no more runs until the schedule is resumed. A run that is under way goes on.")
def pause_or_resume(context: typer.Context, name: Name, host: remote.Host, namespace: remote.Namespace = None) -> None:
    from cdnet.cluster import schedules

    kubeflow = remote.connect(host, namespace)
    schedules.set_enabled(kubeflow, schedules.find(kubeflow, name), context.info_name == "resume")
    typer.echo(f"The schedule is {context.info_name}d.", err=True)


@app.command()
def remove(name: Name, host: remote.Host, namespace: remote.Namespace = None) -> None:
    """Remove a schedule. A run that is under way goes on."""
    from cdnet.cluster import schedules

    kubeflow = remote.connect(host, namespace)
    schedules.remove(kubeflow, schedules.find(kubeflow, name))
    typer.echo("The schedule is removed.", err=True)


def _choices(options: dict[str, Any], old: "Schedule | None") -> "Choices":
    """Returns the options that were given. The others come from the old schedule, or else from the defaults."""
    from cdnet.cluster.cron import local_zone_name
    from cdnet.cluster.schedules import Choices

    if old:
        values = old.choices.model_dump()
    else:
        values = {"format": "cdnet schedule", "cluster_timezone": "UTC", "experiment": remote.EXPERIMENT, "cluster": {}}
    for key in ("cron", "timezone", "cluster_timezone", "experiment"):
        if options[key] is not None:
            values[key] = options[key]
    if not values.get("timezone"):
        values["timezone"] = local_zone_name()

    cluster = remote.cluster_options(options)
    if old and cluster and not (old.choices.cluster or options["image"]):
        raise Refusal(
            "This schedule was created from a compiled --pipeline, so cdnet does not know its cluster options. "
            "Give another --pipeline, or --image with all the cluster options that you want."
        )
    if options["pipeline"]:
        values["cluster"] = cluster
    else:
        values["cluster"] |= cluster
    return Choices.model_validate(values)


def _describe_policy(rules: "RetrainingSettings") -> str:
    when = {
        "on_change": "whenever the training slides change",
        "on_growth": f"when more than {rules.growth * 100:g}% of its training slides have been added or removed",
        "never": "only if the project has no encoder with these settings",
    }
    return f"The encoder will be pre-trained {when[str(rules.encoder)]} (retrain.encoder={rules.encoder})."
