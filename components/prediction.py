"""The first and last components of the prediction pipeline."""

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
    features: str = "",
    features_encoder: str = "",
    patch_um: float = 0.0,
) -> str:
    """Checks the model, lists the slides and stores the run's plan."""
    from dataclasses import replace

    from cdnet.components import task
    from cdnet.components.request import request_from
    from cdnet.config import DEFAULT_PRESET

    with task.reporting():
        request = request_from(
            slides, labels, store, project, DEFAULT_PRESET, settings, "", shards, gpus, "predict", features.strip()
        )
        request = replace(request, features_encoder=features_encoder.strip() or None, patch_um=patch_um or None)
        return task.start(replace(request, model=model.strip() or None, target=target.strip() or None))


@component
def show_predictions(plan: str, metrics: dsl.Output[dsl.Metrics], sheet: dsl.Output[dsl.Dataset]) -> str:
    """Ends the run, and shows its results in Kubeflow. Returns the predictions' URI."""
    from cdnet.components import display, task

    result = task.finish(plan).result()
    display.show_metrics(result, metrics)
    metrics.log_metric("slides_flagged", len(result["flagged"]))
    display.show_file(result["predictions_csv"], sheet)
    return result["predictions"]
