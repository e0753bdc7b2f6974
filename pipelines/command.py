"""The command line of every pipeline's script. It compiles the pipeline, and leaves submitting to `cdnet submit`."""

import argparse
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import fields
from typing import Any, get_args, get_origin

from kfp import compiler

from cdnet.cluster.options import ClusterOptions
from cdnet.errors import Refusal
from cdnet.pipelines.placement import Cluster
from cdnet.wording import flag


def main(build: Callable[[Cluster], Any]) -> None:
    parser = _parser()
    known, submit_options = parser.parse_known_args()
    options = vars(known)
    file = options.pop("compile")
    host = options.pop("host")
    if submit_options and not host:
        parser.error(f"only --host takes {' '.join(submit_options)}")
    if not (file or host):
        parser.error("give --compile or --host")
    if file and not file.endswith((".yaml", ".yml")):
        parser.error("--compile needs a name that ends in .yaml")

    with tempfile.TemporaryDirectory() as scratch:
        file = file or f"{scratch}/pipeline.yaml"
        try:
            cluster = Cluster(**options)
            compiler.Compiler().compile(build(cluster), file)
        except (Refusal, OSError) as error:
            parser.error(str(error))
        if cluster.image_warning:
            print(cluster.image_warning, file=sys.stderr)
        if host:
            submit = [sys.executable, "-m", "cdnet", "submit", "--pipeline", file, "--host", host]
            signal.signal(signal.SIGINT, lambda *_: None)  # `cdnet submit` gets Ctrl-C too, and handles it
            sys.exit(subprocess.call(submit + submit_options))


def _parser() -> argparse.ArgumentParser:
    # argparse cannot wrap a usage line whose metavars have brackets.
    parser = argparse.ArgumentParser(
        usage="%(prog)s [options]", description="Compile the pipeline for Kubeflow, or run it there."
    )
    parser.add_argument("--compile", metavar="FILE.yaml", help="Write the compiled pipeline to this file.")
    parser.add_argument("--host", metavar="URL", help="Submit a run to this Kubeflow, with `cdnet submit`'s options.")
    for option in fields(ClusterOptions):
        kind, *_ = get_args(option.type) or [option.type]  # `int | None` is parsed as `int`
        parsing: dict[str, Any] = {"action": "append"} if get_origin(kind) is list else {"type": kind}
        parser.add_argument(flag(option.name), default=argparse.SUPPRESS, **parsing, **option.metadata)
    return parser
