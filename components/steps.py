"""One component for each stage. Kubeflow ships only a function's text, so each body imports what it calls.

A component that takes a `plan` returns the items for the loop of the next stage, or nothing if that has no loop.
A component that takes a `shard` is the body of such a loop.

There is no `from __future__ import annotations` here, because kfp reads the annotations as objects.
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
    project: str = "",
    preset: str = "tcga-lung",
    settings: str = "",
    encoder: str = "",
    shards: int = 1,
    gpus: int = -1,
    plan: str = "",
) -> str:
    """Matches slides to the sheet, splits the patients and stores the run's plan, unless one is given."""
    if plan:
        return plan
    from cdnet.components import task
    from cdnet.components.request import request_from

    with task.reporting():
        return task.start(request_from(slides, labels, store, project, preset, settings, encoder, shards, gpus))


@component
def resolve_encoder(plan: str) -> list[str]:
    """Fetches the encoders that were given."""
    from cdnet.components.task import run_stage

    return run_stage("resolve_encoder", plan)


@component
def tile(shard: str) -> None:
    """Finds the tissue on a shard of the slides, and stores each slide's Parquet index."""
    from cdnet.components.task import run_shard

    run_shard("tile", shard)


@component
def survey(plan: str) -> list[str]:
    """Records how every slide ended, stops a run that cannot succeed, and estimates the time left."""
    from cdnet.components.task import run_stage

    return run_stage("survey", plan)


@component
def pack(shard: str) -> None:
    """Decodes the pre-training tiles of a shard of the slides."""
    from cdnet.components.task import run_shard

    run_shard("pack", shard)


@component
def pretrain(plan: str) -> list[str]:
    """Pre-trains the encoder, unless one was given."""
    from cdnet.components.task import run_stage

    return run_stage("pretrain", plan)


@component
def fuse(plan: str) -> list[str]:
    """Joins the two networks of each fusion in a study."""
    from cdnet.components.task import run_stage

    return run_stage("fuse", plan)


@component
def embed(shard: str) -> None:
    """Stores the features of a shard of the slides."""
    from cdnet.components.task import run_shard

    run_shard("embed", shard)


@component
def collect(plan: str) -> list[str]:
    """Gathers the shards' features into a feature set."""
    from cdnet.components.task import run_stage

    return run_stage("collect", plan)


@component
def evaluate(plan: str) -> list[str]:
    """Trains and tests the slide classifier."""
    from cdnet.components.task import run_stage

    return run_stage("evaluate", plan)


@component
def report(
    plan: str,
    metrics: dsl.Output[dsl.Metrics],
    charts: dsl.Output[dsl.ClassificationMetrics],
    page: dsl.Output[dsl.HTML],
) -> str:
    """Writes the HTML report, and shows the results in Kubeflow. Returns each target's model, one URI a line."""
    from cdnet.components import display, task
    from cdnet.executors.remote import run_stage
    from cdnet.graph.history import children

    with task.running(plan) as run:
        run_stage(run, "report")
        result = run.result(*children(run))
        display.show_results(result, metrics, charts, page)
    return "\n".join(own["model"] for own in display.each_target(result))


@component
def promote(plan: str) -> list[str]:
    """Puts the run's model in use if it passes the gate."""
    from cdnet.components.task import run_stage

    return run_stage("promote", plan)


@component
def compare(plan: str) -> list[str]:
    """Sets a study's rows side by side, with their paired differences."""
    from cdnet.components.task import run_stage

    return run_stage("compare", plan)


@component
def predict(plan: str) -> list[str]:
    """Classifies the slides, and flags those on which the model should not be trusted."""
    from cdnet.components.task import run_stage

    return run_stage("predict", plan)


@component
def heatmap(plan: str) -> list[str]:
    """Draws where the model looked on each slide."""
    from cdnet.components.task import run_stage

    return run_stage("heatmap", plan)


@component
def deliver(plan: str) -> list[str]:
    """Copies the predictions and heat maps to `predict.out`, if that is set."""
    from cdnet.components.task import run_stage

    return run_stage("deliver", plan)


@component
def other_stage(plan: str, stage: str) -> list[str]:
    """Runs a stage that has no component of its own."""
    from cdnet.components.task import run_stage

    return run_stage(stage, plan)


@component
def other_shard(shard: str, stage: str) -> None:
    """Runs a shard of a stage that has no component of its own."""
    from cdnet.components.task import run_shard

    run_shard(stage, shard)


@component
def shard_list(plan: str, stage: str = "tile") -> list[str]:
    """Lists the items for a stage's loop."""
    from cdnet.components.task import list_tasks

    return list_tasks(stage, plan)


@component
def finish(plan: str) -> None:
    """Ends the run."""
    from cdnet.components.task import finish

    finish(plan)
