"""Which networks a model has, and how each is trained."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cdnet.config.evaluation import ONE_BAG_PER_STEP
from cdnet.tasks.base import Task

_BATCH = 48
_BATCH_OF_LARGE_BAGS = 12
"""Attention needs many steps to find a small lesion. With large sub-bags, more steps take little more time."""
_MIN_BATCH = 8
_MIN_STEPS_PER_EPOCH = 8

_MIN_SUB_BAG = 16
_LARGE_SUB_BAG = 256
_PATCHES_PER_EPOCH = 100_000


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
    batch_size = mil.batch_size or _batch_size(task, sizes)
    sub_bag = mil.sub_bag
    if sub_bag is None and batch_size > 1:
        sub_bag = _sub_bag(task, sizes)
    shared = mil.model_dump(include={"epochs", "lr", "weight_decay", "decay_attention", "whiten", "seed"})
    recipe = Recipe(
        mil.classifier, batch_size=batch_size, sub_bag=sub_bag or None, keep_best_epoch=task.keeps_best_epoch, **shared
    )
    if mil.classifier != "auto":
        return [recipe]
    light = replace(recipe, network="light_attention")
    return [replace(light, whiten=False), replace(light, whiten=True, seed=mil.seed + 1)]


def _batch_size(task: Task, sizes: np.ndarray) -> int:
    """A loss that compares bags, as Cox's does, needs many of them in each step."""
    most = _BATCH
    if not task.COMPARES_BAGS:
        if task.mil.classifier in ONE_BAG_PER_STEP:
            return 1
        if _sub_bag(task, sizes) >= _LARGE_SUB_BAG:
            most = _BATCH_OF_LARGE_BAGS
    return int(np.clip(len(sizes) // _MIN_STEPS_PER_EPOCH, _MIN_BATCH, most))


def _sub_bag(task: Task, sizes: np.ndarray) -> int:
    """A larger cohort has more lesions, so each bag may give fewer patches. In detection a lesion may be small."""
    most = np.clip(_PATCHES_PER_EPOCH // len(sizes), _LARGE_SUB_BAG, 2 * _LARGE_SUB_BAG)
    if task.is_detection:
        most = np.clip(2 * _PATCHES_PER_EPOCH // len(sizes), 2 * _LARGE_SUB_BAG, 12 * _LARGE_SUB_BAG)
    return int(np.clip(math.ceil(np.median(sizes) / 2), _MIN_SUB_BAG, most))
