"""The command line of every pipeline's script."""

import argparse
from collections.abc import Callable
from typing import Any

from kfp import compiler

from cdnet.errors import Refusal
from cdnet.pipelines.placement import MOUNT, Cluster


def main(build: Callable[[Cluster], Any]) -> None:
    parser = argparse.ArgumentParser(description="Compile the pipeline for Kubeflow.")
    parser.add_argument("--compile", required=True, metavar="FILE.yaml", help="where to write it")
    parser.add_argument("--image", default=Cluster.image, help="a container image with cdnet installed")
    parser.add_argument("--volume", metavar="CLAIM", help=f"a ReadWriteMany volume for every task to mount at {MOUNT}")
    parser.add_argument("--gpus", type=int, default=Cluster.gpus, help="GPUs for pre-training; 0 uses none anywhere")
    parser.add_argument("--parallelism", type=int, default=Cluster.parallelism, help="most shards to run at once")
    options = vars(parser.parse_args())
    if not (file := options.pop("compile")).endswith((".yaml", ".yml")):
        parser.error("--compile needs a name that ends in .yaml")
    try:
        compiler.Compiler().compile(build(Cluster(**options)), file)
    except Refusal as refusal:
        parser.error(str(refusal))
