"""From slides and labels to a tested classifier, as a Kubeflow pipeline. The defaults are the paper's for TCGA lung.

python pipelines/tcga_lung.py --compile tcga_lung.yaml --image REPOSITORY@sha256:DIGEST --volume CLAIM
"""

import argparse
from dataclasses import dataclass
from typing import Any, NamedTuple

from kfp import compiler, dsl, kubernetes

from cdnet.components import steps
from cdnet.config import DEFAULT_PRESET

MOUNT = "/data"


@dataclass(frozen=True)
class Cluster:
    """What Kubeflow fixes when a pipeline is compiled."""

    image: str = steps.IMAGE
    volume: str | None = None
    gpus: int | None = 1
    """For pre-training. None on one machine, whose tasks use what it has."""
    parallelism: int = 8
    retries: int = 2

    def place(self, task: dsl.PipelineTask, gpus: int | None = 0, reads_slides: bool = False) -> Any:
        # Kubeflow's cache cannot see behind a URI. The store can, so it is the only cache.
        task.set_container_image(self.image).set_caching_options(False)
        if self.retries:
            task.set_retry(self.retries, backoff_duration="30s", backoff_factor=2, backoff_max_duration="600s")
        if gpus:
            task.set_accelerator_type("nvidia.com/gpu").set_accelerator_limit(gpus)
        if reads_slides:
            task.set_cpu_request("8").set_memory_request("16G")
            kubernetes.empty_dir_mount(task, "shm", "/dev/shm", medium="Memory", size_limit="8Gi")
        if self.volume:
            kubernetes.mount_pvc(task, self.volume, MOUNT)
        return task


class Outputs(NamedTuple):
    model: str
    metrics: dsl.Metrics
    report: dsl.HTML


def build(cluster: Cluster) -> Any:
    place, one_gpu = cluster.place, min(1, cluster.gpus or 0)

    @dsl.pipeline(name="cdnet-tcga-lung")
    def pipeline(
        slides: str = "",
        labels: str = "",
        store: str = f"{MOUNT}/cdnet-store" if cluster.volume else "",
        project: str = "",
        preset: str = DEFAULT_PRESET,
        settings: str = "",
        encoder: str = "",
        shards: int = cluster.parallelism,
        plan: str = "",
    ) -> Outputs:
        """Tiles slides, pre-trains CD-Net with DINO, embeds, and trains and tests DSMIL. For research only.

        Args:
            slides: Slide files or folders, one a line.
            labels: The label sheet.
            store: The folder for all outputs, which every task must be able to reach.
            project: The project whose split to keep. Empty: one named after the split settings.
            preset: tcga-lung, camelyon16 or tiny.
            settings: Overrides such as `split.by=site mil.epochs=20`.
            encoder: A stored or published encoder to use instead of pre-training one.
            shards: How many tasks share the tiling, the packing and the embedding.
            plan: A plan that `cdnet run` prepared, in place of all the above.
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
            gpus=-1 if cluster.gpus is None else cluster.gpus,
            plan=plan,
        )
        plan = place(cohort).output
        listed = place(steps.shard_list(plan=plan))

        def fan_out(step: Any, after: dsl.PipelineTask, gpus: int) -> dsl.PipelineTask:
            with dsl.ParallelFor(listed.output, parallelism=cluster.parallelism) as shard:
                return place(step(shard=shard).after(after), gpus, reads_slides=True)

        tile = fan_out(steps.tile, listed, one_gpu)
        survey = place(steps.survey(plan=plan).after(tile))
        pack = fan_out(steps.pack, survey, 0)
        pretrain = place(steps.pretrain(plan=plan).after(pack), cluster.gpus, reads_slides=True)
        embed = fan_out(steps.embed, pretrain, one_gpu)
        evaluate = place(steps.evaluate(plan=plan).after(embed), one_gpu)
        report = place(steps.report(plan=plan).after(evaluate))
        return Outputs(evaluate.outputs["Output"], evaluate.outputs["metrics"], report.outputs["page"])

    return pipeline


tcga_lung = build(Cluster(gpus=None, parallelism=1, retries=0))
"""The pipeline to call under `kfp.local`, where a retry would only repeat a refusal."""


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile the pipeline for Kubeflow.")
    parser.add_argument("--compile", required=True, metavar="FILE.yaml", help="where to write it")
    parser.add_argument("--image", default=Cluster.image, help="a container image with cdnet installed")
    parser.add_argument("--volume", metavar="CLAIM", help=f"a ReadWriteMany volume for every task to mount at {MOUNT}")
    parser.add_argument("--gpus", type=int, default=Cluster.gpus, help="GPUs for pre-training; 0 uses none anywhere")
    parser.add_argument("--parallelism", type=int, default=Cluster.parallelism, help="most shards to run at once")
    options = vars(parser.parse_args())
    if not (file := options.pop("compile")).endswith((".yaml", ".yml")):
        parser.error("--compile needs a name that ends in .yaml")
    if options["gpus"] < 0 or options["parallelism"] < 1:
        parser.error("--gpus must be 0 or more, and --parallelism 1 or more")
    compiler.Compiler().compile(build(Cluster(**options)), file)


if __name__ == "__main__":
    main()
