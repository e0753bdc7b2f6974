"""The components. Kubeflow ships only a function's text, so each body imports what it calls.

There is no `from __future__ import annotations` here: kfp reads the annotations as objects.
"""

from kfp import dsl

IMAGE = "cdnet:latest"

component = dsl.component(base_image=IMAGE, install_kfp_package=False)


@component
def check_image(version: str) -> None:
    """Fails unless the image holds this version of cdnet. It imports none of it, so that any image can answer."""
    from importlib import metadata

    found = next((package.version for package in metadata.distributions(name="cdnet")), None)
    if found != version:
        held = f"cdnet {found}" if found else "no cdnet"
        raise SystemExit(f"The image holds {held}, but cdnet {version} compiled the pipeline. Build the image again.")


@component
def cohort(
    slides: str,
    labels: str,
    store: str,
    project: str,
    preset: str,
    settings: str,
    encoder: str,
    shards: int,
    gpus: int,
    plan: str,
) -> str:
    """Matches slides to the sheet, splits the patients and stores the run's plan, unless one is given."""
    if plan:
        return plan
    from cdnet.components import task
    from cdnet.components.request import request_from
    from cdnet.planning.prepare import prepare

    with task.reporting():
        request = request_from(slides, labels, store, project, preset, settings, encoder, shards, gpus)
        return task.encode(prepare(request, task.tell).uri)


@component
def shard_list(plan: str) -> list[str]:
    """Lists the shards that have slides to tile, each as PLAN#NUMBER."""
    from cdnet.components.task import busy_shards, running

    with running(plan) as run:
        return busy_shards(run, "tile")


@component
def tile(shard: str) -> None:
    """Finds the tissue on a shard of the slides and stores each one's Parquet index."""
    from cdnet.components.task import run_shard
    from cdnet.stages.tile import tile

    run_shard(tile, shard)


@component
def survey(plan: str) -> list[str]:
    """Records how every slide ended, and stops a run that cannot succeed. Lists the shards to pack."""
    from cdnet.components.task import busy_shards, running
    from cdnet.stages.survey import survey

    with running(plan) as run:
        survey(run)
        return busy_shards(run, "pack")


@component
def pack(shard: str) -> None:
    """Decodes the pre-training tiles of a shard of the slides."""
    from cdnet.components.task import run_shard
    from cdnet.stages.pack import pack

    run_shard(pack, shard)


@component
def pretrain(plan: str) -> list[str]:
    """Pre-trains the encoder, or fetches the ones that were given. Lists the shards to embed."""
    from cdnet.components.task import busy_shards, running
    from cdnet.stages.pretrain import pretrain

    with running(plan) as run:
        pretrain(run)
        return [] if run.plan.goal == "pretrain" else busy_shards(run, "embed")


@component
def embed(shard: str) -> None:
    """Stores the features of a shard of the slides."""
    from cdnet.components.task import run_shard
    from cdnet.stages.embed import embed

    run_shard(embed, shard)


@component
def collect(plan: str) -> list[str]:
    """Joins the shards' features. Lists the plan if its classifier is yet to be trained."""
    from cdnet.components.task import running
    from cdnet.stages.collect import collect
    from cdnet.stages.evaluate import evaluate, is_stored

    with running(plan) as run:
        collect(run)
        if not is_stored(run):
            return [plan]
        evaluate(run)
        return []


@component
def evaluate(plan: str) -> None:
    """Trains and tests the slide classifier."""
    from cdnet.components.task import running
    from cdnet.stages.evaluate import evaluate

    with running(plan) as run:
        evaluate(run)


@component
def report(
    plan: str,
    metrics: dsl.Output[dsl.Metrics],
    charts: dsl.Output[dsl.ClassificationMetrics],
    page: dsl.Output[dsl.HTML],
) -> str:
    """Writes the HTML report, and shows the results in Kubeflow. Returns the model's URI."""
    from cdnet.components import display
    from cdnet.components.task import running
    from cdnet.stages.report import report

    with running(plan) as run:
        display.show_page(report(run), page)
        result = run.result()
        display.show_metrics(result, metrics)
        display.show_charts(result["predictions"], charts, result["positive_class"])
    return result["model"]


@component
def promote_if_plain(plan: str) -> list[str]:
    """Does what `promote` does, but lists the plan instead if the model in use must score slides first."""
    from cdnet.components.task import running
    from cdnet.stages.promote import promote

    with running(plan) as run:
        if not promote(run, may_score=False):
            return [plan]
        run.finish()
        return []


@component
def promote(plan: str) -> None:
    """Puts the run's model in use if it passes the gate, and ends the run."""
    from cdnet.components.task import running
    from cdnet.stages.promote import promote

    with running(plan) as run:
        promote(run)
        run.finish()
