"""A stored model's predictions on new slides, as a Kubeflow pipeline.

python pipelines/predict.py --compile predict.yaml --image REPOSITORY@sha256:DIGEST
"""

from typing import Any, NamedTuple

from kfp import dsl

from cdnet.components import prediction
from cdnet.pipelines import command, graph
from cdnet.pipelines.placement import Cluster


class PredictionOutputs(NamedTuple):
    predictions: str
    sheet: dsl.Dataset
    metrics: dsl.Metrics


def build(cluster: Cluster) -> Any:
    @dsl.pipeline(name="cdnet-predict")
    def pipeline(
        slides: str = "",
        model: str = "",
        labels: str = "",
        store: str = cluster.default_store,
        project: str = "",
        settings: str = "",
        shards: int = cluster.parallelism,
        target: str = "",
        features: str = "",
        features_encoder: str = "",
        patch_um: float = 0.0,
    ) -> PredictionOutputs:
        """Classifies slides with a stored model, flags those not to trust, and draws heat maps. For research only.

        Args:
            slides: Slide files or folders, one a line.
            model: A model's folder. Empty: the store's model in use.
            labels: A sheet that names patients, scales, or labels to score against. May be empty.
            store: The folder for all outputs, which every task must be able to reach.
            project: The project whose model in use to take, if the store has several.
            settings: Overrides such as `predict.top_tiles=0`.
            shards: How many tasks share the tiling and the embedding.
            target: The label column whose model in use to take, if the project has several.
            features: Stored features to classify. The slides are then optional, and only for the heat maps.
            features_encoder: The encoder that made the features, if their files do not say.
            patch_um: The side of their patches in µm, if their files do not say.
        """
        first = prediction.new_slides(
            slides=slides,
            model=model,
            labels=labels,
            store=store,
            project=project,
            target=target,
            features=features,
            features_encoder=features_encoder,
            patch_um=patch_um,
            settings=settings,
            shards=shards,
            gpus=cluster.training_gpus,
        )
        plan = cluster.start(first).output
        tasks = graph.add_stages(cluster, "predict", plan)
        shown = cluster.place(prediction.show_predictions(plan=plan).after(tasks.last)).outputs
        return PredictionOutputs(shown["Output"], shown["sheet"], shown["metrics"])

    return pipeline


if __name__ == "__main__":
    command.main(build)
