"""`cdnet runs` and `cdnet models`."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from cdnet.cli.options import Json, Out, Store, Target
from cdnet.cli.session import show, terminal_session
from cdnet.config import DEFAULT_STORE
from cdnet.errors import Refusal
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.wording import count, duration, examples

if TYPE_CHECKING:
    from cdnet.promotion.registry import Registry
    from cdnet.store.storage import Storage

app = typer.Typer()

Only = Annotated[str | None, Option("--project", metavar="NAME", help="Only this project's.")]


@app.command()
def runs(
    words: Annotated[
        list[str] | None, Argument(metavar="ACTION", help="list (default), show RUN, compare RUN RUN or export RUN.")
    ] = None,
    last: Annotated[int, Option("--last", metavar="N", min=1, help="How many to list.")] = 20,
    out: Out = None,
    store: Store = DEFAULT_STORE,
    project: Only = None,
    as_json: Json = False,
) -> None:
    """List the store's runs, show one, compare two, or export one's results. RUN is an id, or its start or end."""
    from cdnet.graph import history
    from cdnet.store.outputs import open_storage
    from cdnet.terminal import Terminal

    storage = open_storage(store)
    match words or ["list"]:
        case ["export", name] if out is not None:
            from cdnet.cli.summary import saved_lines
            from cdnet.operations.saving import save_past_run

            with terminal_session() as terminal:
                saved = save_past_run(history.find_run(storage, name), out, terminal)
            show(saved, as_json, saved_lines(saved))
        case ["export", *_]:
            raise Refusal("Use `cdnet runs export RUN --out DIR`.")
        case _ if out is not None:
            raise Refusal("--out is only for `cdnet runs export RUN --out DIR`.")
        case ["list"]:
            every = history.summaries(storage, Terminal().say)
            listed = list(islice((run for run in every if project in (None, run["project"])), last))
            show({"runs": listed}, as_json, _runs(listed) if listed else [f"There are no runs in {storage.uri()}."])
        case ["show", name]:
            shown = history.summary(history.find_run(storage, name))
            show(shown, as_json, [*_runs([shown, *shown.get("targets", {}).values()]), "", *_details(shown)])
        case ["compare", first, second]:
            from cdnet.operations.run_comparison import compare

            compared = compare(history.find_run(storage, first), history.find_run(storage, second))
            show(compared, as_json, [*_runs(compared["runs"]), "", *_differences(compared)])
        case _:
            raise Refusal("Use `cdnet runs`, `cdnet runs show RUN` or `cdnet runs compare RUN RUN`.")


@app.command()
def models(
    words: Annotated[
        list[str] | None, Argument(metavar="ACTION", help="list (default), promote RUN or rollback.")
    ] = None,
    store: Store = DEFAULT_STORE,
    project: Only = None,
    target: Target = None,
    as_json: Json = False,
) -> None:
    """List models, put a run's model in use without the gate's comparison, or go back to the one before."""
    from cdnet.promotion.registry import find_registry, registries
    from cdnet.store.outputs import open_storage

    storage = open_storage(store)
    match words or ["list"]:
        case ["list"]:
            found = registries(storage, project, target)
        case ["promote", name]:
            found = [_promote(storage, name, project, target)]
        case ["rollback"]:
            from cdnet.promotion.manual import roll_back

            found = [find_registry(store, project, target)]
            roll_back(*found)
        case _:
            raise Refusal("Use `cdnet models`, `cdnet models promote RUN` or `cdnet models rollback`.")
    projects = [_project(registry) for registry in found]
    lines = [line for described in projects for line in ("", *_decisions(described))][1:]
    show({"projects": projects}, as_json, lines or [f"No model is in use in {storage.uri()}. `cdnet run` makes one."])


def _promote(storage: "Storage", name: str, project: str | None, target: str | None) -> "Registry":
    from cdnet.graph.history import find_run, run_of_target
    from cdnet.promotion.manual import promote_by_hand
    from cdnet.terminal import Terminal

    run = find_run(storage, name)
    if project not in (None, run.plan.project):
        raise Refusal(f"Run {run.plan.run_id} is not of project {project}.")
    run = run_of_target(run, target)
    run.listener = Terminal()
    return promote_by_hand(run)


def _project(registry: "Registry") -> dict[str, Any]:
    hidden = {"basis", "labels", "trial", "final"}
    decisions = [d.model_dump(exclude=hidden) | {"model": registry.uri(d)} for d in registry.decisions]
    in_use = registry.succession[-1]
    return {
        "project": registry.project,
        "target": registry.target,
        "in_use": registry.uri(in_use),
        "run": in_use.run,
        "decisions": decisions,
    }


def _decisions(project: dict[str, Any]) -> Iterator[str]:
    yield f"For the target {project['target']}, project {project['project']} uses the model of run {project['run']}:"
    yield project["in_use"]
    rows = [
        (_when(d["time"]), d["action"], d["run"], TITLES[d["metric"]], _value(d["score"] or d["auc"]), d["reason"])
        for d in project["decisions"]
    ]
    yield from _table(("Date", "Decision", "Run", "Metric", "Test", "Reason"), rows[::-1])


def _runs(listed: Sequence[dict[str, Any]]) -> Iterator[str]:
    rows = [
        (
            run["run"],
            run["command"],
            run["state"],
            f"{run['n_slides']:,}",
            duration(run["total_seconds"]) if run["seconds"] else "",
            *_main_scores(run),
            run.get("promotion", {}).get("action", ""),
            run["project"] or "",
            run.get("target") or "",
        )
        for run in listed
    ]
    heads = (
        "Run",
        "Command",
        "State",
        "Slides",
        "Time",
        "Metric",
        "Validation",
        "Test",
        "Promotion",
        "Project",
        "Target",
    )
    return _table(heads, rows)


def _main_scores(run: dict[str, Any]) -> tuple[str, str, str]:
    """Returns the main metric's title, and its value on the validation and test slides."""
    from cdnet.graph.history import headline_metrics

    if "metrics" not in run:
        return "", "", ""
    name = headline_metrics(run)[0]
    test = _value(run["metrics"][name]) + (" (edited)" if run.get("test_edits") else "")
    return TITLES[name], _value(run.get("validation_metrics", {}).get(name)), test


def _details(run: dict[str, Any]) -> Iterator[str]:
    from cdnet.graph.history import OUTPUT_URIS, headline_metrics
    from cdnet.graph.results import describe_work

    for step, seconds in run["seconds"].items():
        yield f"{step:<15} {seconds:>9,.1f} s  {describe_work(run['work'].get(step, {}))}".rstrip()
    for name in headline_metrics(run):
        for key, slides in (("metrics", "test"), ("validation_metrics", "validation")):
            if key in run:
                yield f"{TITLES[name]:<15} {Estimate(**run[key][name])} on the {slides} slides"
    facts = {name.capitalize(): run.get(name) for name in ("failure", *OUTPUT_URIS)}
    facts |= {"Promotion": run.get("promotion", {}).get("reason"), "Last activity": _when(run["last_sign"])}
    yield from (f"{title:<15} {fact}" for title, fact in facts.items() if fact)


def _differences(compared: dict[str, Any]) -> Iterator[str]:
    yield from (f"{key}: {first} -> {second}" for key, (first, second) in compared["settings"].items())
    for noun, change in (("slide", "added"), ("slide", "removed"), ("label", "changed")):
        if names := compared[f"{noun}s_{change}"]:
            yield f"{count(len(names), noun)} {change}: {examples(names, 5)}"
    if not compared["differences"]:
        yield "They share no test slides with the same labels and task, so their scores cannot be paired."
        return
    yield f"The second minus the first, on {count(compared['shared_test_patients'], 'test patient')} that they share:"
    for name, difference in compared["differences"].items():
        yield f"{TITLES[name]:<12} {Estimate(**difference)}"


def _value(estimate: dict[str, float | None] | None) -> str:
    return "" if not estimate or estimate["value"] is None else f"{estimate['value']:.3f}"


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yields columns that are never cut or wrapped, so that an id can be copied."""
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    for row in (heads, *rows):
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
