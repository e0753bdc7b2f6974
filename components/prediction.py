"""The prediction pipeline's own components. As in `steps`, each body imports what it calls."""

from kfp import dsl

from cdnet.components.steps import component


@component
def new_slides(
    slides: str,
    model: str,
    labels: str,
    store: str,
    project: str,
    settings: str,
    shards: int,
    gpus: int,
    target: str = "",
) -> str:
    """Checks the model, lists the slides and stores the run's plan."""
    from dataclasses import replace

    from cdnet.components import task
    from cdnet.components.request import request_from
    from cdnet.config import DEFAULT_PRESET
    from cdnet.planning.prepare import prepare

    with task.reporting():
        request = request_from(slides, labels, store, project, DEFAULT_PRESET, settings, "", shards, gpus, "predict")
        request = replace(request, model=model.strip() or None, target=target.strip() or None)
        return task.encode(prepare(request, task.tell).uri)


@component
def classify(plan: str, metrics: dsl.Output[dsl.Metrics], sheet: dsl.Output[dsl.Dataset]) -> str:
    """Classifies the slides, flags those not to trust, and draws heat maps. Returns the predictions' URI."""
    import shutil

    from cdnet.components.display import show_metrics
    from cdnet.components.task import running
    from cdnet.executors.local import AFTER_EMBEDDING
    from cdnet.store.uris import local_path

    with running(plan) as run:
        for step in AFTER_EMBEDDING:
            step(run)
        result = run.result()
        show_metrics(result, metrics)
        metrics.log_metric("slides_flagged", len(result["flagged"]))
        shutil.copyfile(local_path(result["predictions_csv"]), sheet.path)
        run.finish()
    return result["predictions"]
