"""A run's results, as the artifacts that Kubeflow's pages show."""

import shutil
from typing import Any

from kfp import dsl

from cdnet.store.uris import local_path


def show_page(uri: str, page: dsl.HTML) -> None:
    shutil.copyfile(local_path(uri), page.path)


def show_metrics(result: dict[str, Any], metrics: dsl.Metrics) -> None:
    for name, estimate in result.get("metrics", {}).items():
        for part, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
            if estimate[part] is not None:
                metrics.log_metric(name + suffix, estimate[part])
    for name, number in result["slide_counts"].items():
        metrics.log_metric(name if name == "tiles" else f"slides_{name}", number)
