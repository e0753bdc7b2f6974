"""Several encoders or classifiers on one split, as a Kubeflow pipeline. The default is the paper's Table 1.

python pipelines/study.py --compile study.yaml --image REPOSITORY@sha256:DIGEST
"""

from typing import Any

from kfp import dsl

from cdnet.components import study as own
from cdnet.pipelines import command, graph
from cdnet.pipelines.placement import LOCAL, Cluster


def build(cluster: Cluster) -> Any:
    @dsl.pipeline(name="cdnet-study")
    def pipeline(
        slides: str = "",
        labels: str = "",
        store: str = cluster.default_store,
        project: str = "",
        preset: str = "",
        settings: str = "",
        table: str = "",
        encoders: str = "",
        vary: str = "",
        features: str = "",
        shards: int = cluster.parallelism,
        plan: str = "",
    ) -> dsl.Markdown:
        """Compares encoders and slide classifiers on one cohort and one split. For research only.

        Args:
            slides: Slide files, folders, gs:// or s3:// prefixes or GDC manifests, one a line.
            labels: The label sheets, one a line.
            store: Where all outputs go, which every task must be able to reach.
            project: The project whose split to keep. Empty: one named after the split settings.
            preset: tcga-lung, camelyon16 or tiny. Empty: the table's.
            settings: Overrides such as `split.by=site mil.epochs=20`.
            table: 1 or 2, for that table of the paper.
            encoders: The encoders to compare, one a line. Empty: the table's.
            vary: The `mil` settings to vary, one a line, such as `mil.lr=1e-4,1e-3`.
            features: Stored features, in place of the slides and encoders.
            shards: How many tasks share the tiling, the packing and the embedding.
            plan: The stored plan of an unfinished study to continue, in place of all the above.
        """
        design = own.design(
            slides=slides,
            labels=labels,
            store=store,
            project=project,
            preset=preset,
            settings=settings,
            table=table,
            encoders=encoders,
            vary=vary,
            features=features,
            shards=shards,
            gpus=cluster.training_gpus,
            plan=plan,
        )
        plan = cluster.start(design).output
        tasks = graph.add_stages(cluster, "study", plan)
        return cluster.place(own.show_table(plan=plan).after(tasks.last)).outputs["table"]

    return pipeline


study = build(LOCAL)
"""The pipeline to call under `kfp.local`."""

if __name__ == "__main__":
    command.main(build)
