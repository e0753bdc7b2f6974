"""The components. Kubeflow ships only a function's text, so each body imports what it calls.

There is no `from __future__ import annotations` here: kfp reads the annotations as objects.
"""

from kfp import dsl

IMAGE = "cdnet:latest"

component = dsl.component(base_image=IMAGE, install_kfp_package=False)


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
    from cdnet.stages.prepare import prepare

    with task.reporting():
        request = request_from(slides, labels, store, project, preset, settings, encoder, shards, gpus)
        return task.encode(prepare(request, task.tell).uri)


@component
def shard_list(plan: str) -> list[str]:
    """What the loops run over: PLAN#NUMBER for each shard.

    `kfp.local` loops over a task's sole output only, and gives a loop's body no other task's output.
    """
    from cdnet.components.task import running

    with running(plan) as run:
        return [f"{plan}#{number}" for number in range(run.plan.shards)]


@component
def tile(shard: str) -> None:
    """Finds the tissue on a shard of the slides and stores each one's Parquet index."""
    from cdnet.components.task import run_shard
    from cdnet.stages.tile import tile

    run_shard(tile, shard)


@component
def survey(plan: str) -> None:
    """Lists how every slide ended, and stops a run that cannot succeed."""
    from cdnet.components.task import running
    from cdnet.stages.survey import survey

    with running(plan) as run:
        survey(run)


@component
def pack(shard: str) -> None:
    """Decodes the pre-training tiles of a shard of the slides."""
    from cdnet.components.task import run_shard
    from cdnet.stages.pack import pack

    run_shard(pack, shard)


@component
def pretrain(plan: str) -> None:
    """Pre-trains the encoder on all of this task's GPUs, or fetches the one that was given."""
    from cdnet.components.task import running
    from cdnet.stages.pretrain import pretrain

    with running(plan) as run:
        pretrain(run)


@component
def embed(shard: str) -> None:
    """Stores the features of a shard of the slides."""
    from cdnet.components.task import run_shard
    from cdnet.stages.embed import embed

    run_shard(embed, shard)


@component
def evaluate(plan: str, metrics: dsl.Output[dsl.Metrics]) -> str:
    """Trains and tests the slide classifier. Returns the model's URI."""
    from cdnet.components.task import running
    from cdnet.stages.collect import collect
    from cdnet.stages.evaluate import evaluate

    with running(plan) as run:
        collect(run)
        evaluate(run)
        result = run.result()
    for name, estimate in result["metrics"].items():
        for part, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
            if estimate[part] is not None:
                metrics.log_metric(name + suffix, estimate[part])
    for name, number in result["slide_counts"].items():
        metrics.log_metric(name if name == "tiles" else f"slides_{name}", number)
    return result["model"]


@component
def report(plan: str, page: dsl.Output[dsl.HTML]) -> None:
    """Writes the HTML report."""
    import shutil

    from cdnet.components.task import running
    from cdnet.stages.report import report

    with running(plan) as run:
        shutil.copyfile(report(run), page.path)
