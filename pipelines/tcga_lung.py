"""From slides and labels to a tested classifier, as a Kubeflow pipeline. The defaults are the paper's for TCGA lung.

python pipelines/tcga_lung.py --compile tcga_lung.yaml --image REPOSITORY@sha256:DIGEST --nodes 2 --gpus 4
python pipelines/tcga_lung.py --host URL --image REPOSITORY@sha256:DIGEST --slides SRC --labels SHEET --store URI
"""

from typing import Any, NamedTuple

from kfp import dsl

from cdnet.components import steps
from cdnet.config import DEFAULT_PRESET
from cdnet.pipelines import command, graph
from cdnet.pipelines.placement import LOCAL, Cluster


class RunOutputs(NamedTuple):
    model: str
    metrics: dsl.Metrics
    report: dsl.HTML
    charts: dsl.ClassificationMetrics


def build(cluster: Cluster) -> Any:
    @dsl.pipeline(name="cdnet-tcga-lung")
    def pipeline(
        slides: str = "",
        labels: str = "",
        store: str = cluster.default_store,
        project: str = "",
        preset: str = DEFAULT_PRESET,
        settings: str = "",
        encoder: str = "",
        shards: int = cluster.parallelism,
        plan: str = "",
    ) -> RunOutputs:
        """Tiles slides, pre-trains CD-Net with DINO, embeds, and trains and tests DSMIL. For research only.

        Args:
            slides: Slide files, folders, gs:// or s3:// prefixes or GDC manifests, one a line.
            labels: The label sheets, one a line.
            store: Where outputs are kept: a gs:// or s3:// prefix, or a folder that every pod mounts.
            project: The project whose split to keep. Empty: one named after the split settings.
            preset: tcga-lung, camelyon16 or tiny.
            settings: Overrides such as `split.by=site mil.epochs=20`.
            encoder: A stored or published encoder to use instead of pre-training one.
            shards: How many tasks share the tiling, the packing and the embedding.
            plan: The stored plan of an unfinished run to continue, in place of all the above.
        """
        cohort = steps.cohort(
            slides=slides,
            labels=labels,
            store=store,
            project=project,
            preset=preset,
            settings=settings,
            encoder=encoder,
            shards=shards,
            gpus=cluster.training_gpus,
            plan=plan,
        )
        plan = cluster.start(cohort).output
        tasks = graph.add_stages(cluster, "run", plan)
        cluster.place(steps.finish(plan=plan).after(tasks.last))
        report = tasks.by_stage["report"].outputs
        return RunOutputs(report["Output"], report["metrics"], report["page"], report["charts"])

    return pipeline


tcga_lung = build(LOCAL)
"""The pipeline to call under `kfp.local`."""

if __name__ == "__main__":
    command.main(build)
