"""Which networks a model has, and how each is trained."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cdnet.config.evaluation import ONE_BAG_PER_STEP
from cdnet.tasks.base import Task

_BATCH = 48
_MIN_BATCH = 8
_MIN_STEPS_PER_EPOCH = 8
_MIN_SUB_BAG = 16
_MAX_SUB_BAG = 512
_MAX_SUB_BAG_IN_DETECTION = 4096
_PATCHES_PER_STEP = 256 * _BATCH


@dataclass(frozen=True)
class Recipe:
    """The settings of `MilSettings` for one network, with nothing left to decide."""

    network: str
    epochs: int
    lr: float
    weight_decay: float
    decay_attention: bool
    batch_size: int
    sub_bag: int | None
    """None for whole bags."""
    whiten: bool
    keep_best_epoch: bool
    seed: int


def recipes_for(task: Task, sizes: np.ndarray) -> list[Recipe]:
    """Returns a recipe for each network of the model. `sizes` are the numbers of patches in the training bags."""
    mil = task.mil
    if mil.classifier == "mean_pooling":
        return []
    batch_size = mil.batch_size or int(np.clip(len(sizes) // _MIN_STEPS_PER_EPOCH, _MIN_BATCH, _BATCH))
    if not mil.batch_size and mil.classifier in ONE_BAG_PER_STEP and not task.COMPARES_BAGS:
        batch_size = 1
    sub_bag = mil.sub_bag
    if sub_bag is None and batch_size > 1:
        # A larger batch has more lesions, so each bag may give fewer patches. In detection a lesion may be small.
        most = min(_MAX_SUB_BAG, _PATCHES_PER_STEP // min(batch_size, _BATCH))
        if task.is_detection:
            most = min(_MAX_SUB_BAG_IN_DETECTION, 2 * _PATCHES_PER_STEP // min(batch_size, _BATCH))
        sub_bag = int(np.clip(math.ceil(np.median(sizes) / 2), _MIN_SUB_BAG, most))
    shared = mil.model_dump(include={"epochs", "lr", "weight_decay", "decay_attention", "whiten", "seed"})
    recipe = Recipe(
        mil.classifier, batch_size=batch_size, sub_bag=sub_bag or None, keep_best_epoch=task.keeps_best_epoch, **shared
    )
    if mil.classifier != "auto":
        return [recipe]
    light = replace(recipe, network="light_attention")
    return [replace(light, whiten=False), replace(light, whiten=True, seed=mil.seed + 1)]
