"""Several encoders on one cohort and one split, as a Kubeflow pipeline. The default is the paper's Table 1.

python pipelines/study.py --compile study.yaml --image REPOSITORY@sha256:DIGEST
"""

from typing import Any

from kfp import dsl

from cdnet.components import steps
from cdnet.components import study as own
from cdnet.pipelines import command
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
        shards: int = cluster.parallelism,
        plan: str = "",
    ) -> dsl.Markdown:
        """Compares encoders on one cohort and one split. For research only.

        Args:
            slides: Slide files, folders, gs:// prefixes or GDC manifests, one a line.
            labels: The label sheets, one a line.
            store: Where all outputs go, which every task must be able to reach.
            project: The project whose split to keep. Empty: one named after the split settings.
            preset: tcga-lung, camelyon16 or tiny. Empty: the table's.
            settings: Overrides such as `split.by=site mil.epochs=20`.
            table: 1 or 2, for that table of the paper.
            encoders: The encoders to compare, one a line. Empty: the table's.
            shards: How many tasks share the tiling, the packing and the embedding.
            plan: A plan that `cdnet study` prepared, in place of all the above.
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
            shards=shards,
            gpus=cluster.training_gpus,
            plan=plan,
        )
        plan = cluster.start(design).output
        tile = cluster.fan_out(steps.tile, cluster.place(steps.shard_list(plan=plan)), gpu=True)
        pack = cluster.fan_out(steps.pack, cluster.place(own.to_pack(plan=plan).after(tile), heavy=True))
        untrained = cluster.place(own.to_pretrain(plan=plan).after(pack))
        with dsl.ParallelFor(untrained.output, parallelism=cluster.parallelism) as item:
            pretrain = cluster.place_launcher(own.pretrain_one(item=item))
        unembedded = cluster.place(own.to_embed(plan=plan).after(pretrain), heavy=True)
        embed = cluster.fan_out(steps.embed, unembedded, gpu=True)
        untested = cluster.place(own.to_evaluate(plan=plan).after(embed), heavy=True)
        evaluate = cluster.fan_out(own.evaluate_one, untested, gpu=True)
        return cluster.place(own.compare(plan=plan).after(evaluate)).outputs["table"]

    return pipeline


study = build(LOCAL)
"""The pipeline to call under `kfp.local`."""

if __name__ == "__main__":
    command.main(build)
