"""The main pipeline, followed by a task that fails unless Kubeflow hands it the run's metrics, charts and report.

Kubeflow's REST API does not serve these artifacts, so a task is the one reader that every installation has.
"""

from kfp import dsl

from cdnet.components import steps
from cdnet.pipelines import command, graph


@steps.component
def inspect(
    model: str,
    metrics: dsl.Input[dsl.Metrics],
    charts: dsl.Input[dsl.ClassificationMetrics],
    page: dsl.Input[dsl.HTML],
) -> None:
    from pathlib import Path

    from cdnet.store.uris import is_folder

    assert is_folder(model), model
    scores = metrics.metadata
    assert 0 <= scores["auc_low"] <= scores["auc"] <= scores["auc_high"] <= 1, scores
    assert scores["tiles"] == 24, scores
    # Kubeflow wraps each value that is not a number or a text, under the name of its type.
    assert sum(sum(row["row"]) for row in charts.metadata["confusionMatrix"]["struct"]["rows"]) == 12, charts.metadata
    assert charts.metadata["confidenceMetrics"]["list"], charts.metadata
    assert "</html>" in Path(page.path).read_text()


def build(cluster):
    @dsl.pipeline(name="cdnet-acceptance-artifacts")
    def pipeline(slides: str, labels: str, store: str, preset: str, settings: str, shards: int):
        cohort = steps.cohort(
            slides=slides,
            labels=labels,
            store=store,
            preset=preset,
            settings=settings,
            shards=shards,
            gpus=cluster.training_gpus,
        )
        plan = cluster.start(cohort).output
        shown = graph.add_stages(cluster, "run", plan).by_stage["report"].outputs
        check = inspect(model=shown["Output"], metrics=shown["metrics"], charts=shown["charts"], page=shown["page"])
        cluster.place(check)

    return pipeline


if __name__ == "__main__":
    command.main(build)
