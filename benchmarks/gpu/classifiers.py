"""Times 25 DSMIL classifiers that train together, against the reference loop that trains one at a time."""

import math

from benchmarks.classifier import Training, random_bags, spread_sizes
from benchmarks.gpu.results import Row
from benchmarks.gpu.worker import Context
from cdnet import compute

_TARGET_SPEED_UP = 60
_CLASSIFIERS = 25
_WIDTH = 384
_BASELINE_SHARE = 0.1
"""The reference loop's rate does not depend on its length, so one classifier trains for this fraction of the epochs."""


def measure(context: Context) -> None:
    workload = context.workload
    sizes = spread_sizes(workload.mean_bag_size, workload.bags)
    training = Training(random_bags(sizes, _WIDTH, str(context.folder)))
    name = f"{_CLASSIFIERS} classifiers, bags of {workload.mean_bag_size} × {_WIDTH}"
    row = Row(name, "updates/s", "One after another, float32", context.target(_TARGET_SPEED_UP))
    row.details = {"bags": workload.bags, "epochs": workload.epochs}

    training.rate_alone(epochs=1)  # This loads the GPU's libraries, which neither measurement should pay for.
    row.baseline_rate = training.rate_alone(math.ceil(_BASELINE_SHARE * workload.epochs))
    context.save_row(row)

    with compute.recording() as row.compute:
        row.rate = training.rate_together(_CLASSIFIERS, workload.epochs)
    context.save_row(row)
