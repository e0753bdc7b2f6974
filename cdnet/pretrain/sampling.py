"""Which tiles and which random choices each step gets: a function of the seed and the step, and of nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cdnet.geometry import CONTEXT_FACTOR
from cdnet.pretrain.recipes import draw, draw_drop_path, draw_windows, view_recipes
from cdnet.pretrain.schedule import Schedule

_ORDER, _CHOICES = 0, 1


@dataclass(frozen=True)
class Sample:
    """Some tiles of a step, with all that is random about them. Each list has an entry for each group of views."""

    tiles: np.ndarray
    """Their numbers in the packs, (B,)."""
    instances: np.ndarray
    """Which of a tile's sixteen squares a 20× encoder gets, (B,)."""
    choices: list[np.ndarray]
    """(views, B)."""
    keep: list[np.ndarray]
    """Drop path, (views, B, depth, 2)."""

    def __getitem__(self, part: slice) -> "Sample":
        choices, keep = ([group[:, part] for group in groups] for groups in (self.choices, self.keep))
        return Sample(self.tiles[part], self.instances[part], choices, keep)


def samples(n_tiles: int, schedule: Schedule, depth: int, first_step: int) -> Iterator[Sample]:
    """The whole batch of each step. Every epoch shuffles all the tiles of all the slides."""
    settings, n = schedule.settings, schedule.settings.batch_size
    groups = view_recipes(settings)
    for step in range(first_step, schedule.steps):
        epoch, position = divmod(step, schedule.steps_per_epoch)
        if position == 0 or step == first_step:
            order = np.random.default_rng([_ORDER, epoch, settings.seed]).permutation(n_tiles)
        rng = np.random.default_rng([_CHOICES, step, settings.seed])
        windows = draw_windows(settings.view_px, n, rng)
        yield Sample(
            tiles=order[position * n : (position + 1) * n],
            instances=rng.integers(CONTEXT_FACTOR**2, size=n),
            choices=[np.stack([draw(recipe, windows, rng) for recipe in group]) for group in groups],
            keep=[np.stack([draw_drop_path(settings.drop_path, depth, n, rng) for _ in group]) for group in groups],
        )
