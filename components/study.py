"""The first and last components of the study pipeline."""

from kfp import dsl

from cdnet.components.steps import component


@component
def design(
    slides: str,
    features: str,
    labels: str,
    store: str,
    project: str,
    preset: str,
    settings: str,
    table: str,
    encoders: str,
    vary: str,
    shards: int,
    gpus: int,
    plan: str,
) -> str:
    """Checks the rows, splits the patients and stores the study's plan, unless one is given."""
    if plan:
        return plan
    from dataclasses import replace

    from cdnet.components import task
    from cdnet.components.request import lines, request_from
    from cdnet.config.study import choose

    with task.reporting():
        features = features.strip()
        chosen = choose(table.strip(), preset.strip(), lines(encoders), has_other_rows=bool(vary.strip() or features))
        request = request_from(
            slides, labels, store, project, chosen.preset, settings, "", shards, gpus, "study", features, lines(vary)
        )
        return task.start(replace(request, encoders=chosen.encoders, table=chosen.table))


@component
def show_table(plan: str, table: dsl.Output[dsl.Markdown]) -> None:
    """Ends the study, and shows its table in Kubeflow."""
    from cdnet.components import display, task

    display.show_file(task.finish(plan).result()["table"], table)
