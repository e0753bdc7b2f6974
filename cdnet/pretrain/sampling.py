"""Draws each step's tiles and random choices, which depend on the seed and the step and on nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cdnet.geometry import CONTEXT_FACTOR
from cdnet.pretrain.recipes import draw, draw_drop_path, draw_windows, view_recipes
from cdnet.pretrain.schedule import TrainingSchedule

# These keep apart the random streams that come from one seed.
_ORDER = 0
_CHOICES = 1


@dataclass(frozen=True)
class SampledBatch:
    """Some tiles of a step, with all of their random choices. Each list has an entry for each group of views."""

    tiles: np.ndarray
    """The tiles' numbers in the packs, (B,)."""
    patches: np.ndarray
    """Which of each tile's sixteen patches a 20× encoder gets, (B,)."""
    choices: list[np.ndarray]
    """The crops and colour changes, (views, B)."""
    keep: list[np.ndarray]
    """The drop path factors, (views, B, depth, 2)."""

    def __getitem__(self, part: slice) -> "SampledBatch":
        choices = [group[:, part] for group in self.choices]
        keep = [group[:, part] for group in self.keep]
        return SampledBatch(self.tiles[part], self.patches[part], choices, keep)


def samples(n_tiles: int, schedule: TrainingSchedule, depth: int, first_step: int) -> Iterator[SampledBatch]:
    """Yields the whole batch of each step. Every epoch shuffles all the tiles of all the slides."""
    settings = schedule.settings
    n = settings.batch_size
    groups = view_recipes(settings)
    for step in range(first_step, schedule.steps):
        epoch, position = divmod(step, schedule.steps_per_epoch)
        if position == 0 or step == first_step:
            order = np.random.default_rng([_ORDER, epoch, settings.seed]).permutation(n_tiles)
        # Seeded results depend on the order of these draws.
        rng = np.random.default_rng([_CHOICES, step, settings.seed])
        windows = draw_windows(settings.view_px, n, rng)
        patches = rng.integers(CONTEXT_FACTOR**2, size=n)
        choices, keep = [], []
        for group in groups:
            choices.append(np.stack([draw(recipe, windows, rng) for recipe in group]))
        for group in groups:
            keep.append(np.stack([draw_drop_path(settings.drop_path, depth, n, rng) for _ in group]))
        yield SampledBatch(order[position * n : (position + 1) * n], patches, choices, keep)
