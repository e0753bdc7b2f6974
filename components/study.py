"""The study's components. Each but the first gets the plan of the study's own run."""

from kfp import dsl

from cdnet.components.steps import component


@component
def design(
    slides: str,
    labels: str,
    store: str,
    project: str,
    preset: str,
    settings: str,
    table: str,
    encoders: str,
    shards: int,
    gpus: int,
    plan: str,
) -> str:
    """Checks the encoders, splits the patients and stores the study's plan, unless one is given."""
    if plan:
        return plan
    from dataclasses import replace

    from cdnet.components import task
    from cdnet.components.request import request_from
    from cdnet.config.study import choose
    from cdnet.planning.study import Study

    with task.reporting():
        chosen = choose(table.strip(), preset.strip(), [line for line in encoders.splitlines() if line.strip()])
        request = request_from(slides, labels, store, project, chosen.preset, settings, "", shards, gpus)
        return task.encode(Study.start(replace(request, encoders=chosen.encoders), chosen.table, task.tell).run.uri)


@component
def to_pack(plan: str) -> list[str]:
    """Stops a study that cannot succeed, fetches the published encoders, and lists the shards to pack."""
    from cdnet.components.task import item, running
    from cdnet.planning.study import Study
    from cdnet.stages import study_steps as steps

    with running(plan) as run:
        return [item(uri, number) for uri, number in steps.to_pack(Study.of(run))]


@component
def to_pretrain(plan: str) -> list[str]:
    """Lists the encoders that are yet to be trained."""
    from cdnet.components.task import item, running
    from cdnet.planning.study import Study
    from cdnet.stages import study_steps as steps

    with running(plan) as run:
        return [item(run.uri, number) for number in steps.to_pretrain(Study.of(run))]


@component
def pretrain_one(item: str) -> None:
    """Pre-trains one encoder."""
    from cdnet.components.task import run_shard
    from cdnet.stages import study_steps as steps

    run_shard(steps.pretrain_one, item)


@component
def to_embed(plan: str) -> list[str]:
    """Joins the fusions, and lists the shards to embed. One read of a slide feeds every encoder."""
    from cdnet.components.task import item, running
    from cdnet.planning.study import Study
    from cdnet.stages import study_steps as steps

    with running(plan) as run:
        return [item(uri, number) for uri, number in steps.to_embed(Study.of(run))]


@component
def to_evaluate(plan: str) -> list[str]:
    """Joins the shards' features, and lists the rows whose classifier is yet to be trained."""
    from cdnet.components.task import item, running
    from cdnet.planning.study import Study
    from cdnet.stages import study_steps as steps

    with running(plan) as run:
        return [item(run.uri, number) for number in steps.to_evaluate(Study.of(run))]


@component
def evaluate_one(item: str) -> None:
    """Trains, tests and reports on one row's classifier."""
    from cdnet.components.task import run_shard
    from cdnet.stages import study_steps as steps

    run_shard(steps.evaluate_one, item)


@component
def compare(plan: str, table: dsl.Output[dsl.Markdown]) -> None:
    """Sets the rows side by side, with their paired differences."""
    import shutil

    from cdnet.components.task import running
    from cdnet.planning.study import Study
    from cdnet.stages.compare import compare
    from cdnet.store.uris import local_path

    with running(plan) as run:
        compare(Study.of(run))
        shutil.copyfile(local_path(run.result()["table"]), table.path)
