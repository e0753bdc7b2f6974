"""Bags that are laid out for training, which reads a small part of each of them many times."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from cdnet.mil.bags import BagInfo, Bags, evenly_spaced

LARGE_BAG = 2048
"""A bag with more patches than this is large."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MAX_NUMBERS_IN_SINGLE_PRECISION = 2**28
_NUMBERS_AT_ONCE = 2**19
_ROWS_CHECKED = 64
_MAX_ROUNDING = 0.02


class TrainingBags(Bags):
    """A large cohort is stored in half precision, unless that would distort its features.

    A large bag is stored in an order in which any run of rows is spread evenly over the slide. A sub-bag then takes
    one read, in place of one for each patch. `bags[i]` still has the slide's own order.
    """

    def __init__(
        self,
        wanted: Mapping[str, BagInfo],
        scratch: Path,
        slides_per_bag: Sequence[int] | None = None,
        on_file_read: Callable[[str], None] = lambda file: None,
    ) -> None:
        self._on_file_read = on_file_read
        self._moments: dict[int, np.ndarray] = {}
        super().__init__(wanted, scratch, slides_per_bag)
        self.means, self.variances = np.stack([self._moments.pop(index) for index in range(len(self))], 1)
        """Each bag's own, (B, F)."""

    def __getitem__(self, index: int | np.integer) -> np.ndarray:
        bag = np.empty((self.sizes[index], self.width), np.float32)
        patch_at = np.argsort(_places(len(bag)))
        for part in self._parts(len(bag)):
            bag[patch_at[part]] = self.floats(self.starts[index] + part)
        return bag

    def patches(self, index: int, patches: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns `bags[index][patches]`, and reads no other patches."""
        distinct, repeats = np.unique(_places(self.sizes[index])[patches], return_inverse=True)
        return self.floats(self.starts[index] + distinct)[repeats]

    def floats(self, rows: np.ndarray) -> np.ndarray:
        """Returns `Bags.rows` as float32."""
        if self.dtype == np.float32:
            return self.rows(rows)
        found = np.empty((len(rows), self.width), np.float32)
        for part in self._parts(len(rows)):  # PyTorch converts several times as fast as NumPy.
            torch.from_numpy(found[part[0] : part[-1] + 1]).copy_(torch.from_numpy(self.rows(rows[part])))
        return found

    def _parts(self, rows: int) -> list[np.ndarray]:
        """Divides that many rows into parts that fit in the processor's cache."""
        step = max(1, _NUMBERS_AT_ONCE // self.width)
        return np.split(np.arange(rows), range(step, rows, step))

    def _fill(self, wanted: Mapping[str, BagInfo]) -> None:
        if not self._try_to_fill(wanted, may_round=True):
            self._try_to_fill(wanted, may_round=False)

    def _try_to_fill(self, wanted: Mapping[str, BagInfo], may_round: bool) -> bool:
        """Gives up, and returns False, if half precision would distort a bag."""
        missing = self.sizes.copy()
        for first_row, rows in self._chunks(wanted, self._on_file_read):
            rounds = may_round and self.starts[-1] * self.width > _MAX_NUMBERS_IN_SINGLE_PRECISION
            self.dtype = np.float16 if rounds else np.float32
            if rounds and not _survives_rounding(rows):
                return False
            for part in self._parts(len(rows)):
                piece = rows[part]
                self._write(first_row + part[0], torch.from_numpy(piece).half().numpy() if rounds else piece)
            index = int(np.searchsorted(self.starts, first_row, "right")) - 1
            missing[index] -= len(rows)
            if not missing[index]:
                self._finish(index)
        return True

    def _finish(self, index: int) -> None:
        """Measures and reorders a bag as soon as it is complete, while the system still has it in memory."""
        start = self.starts[index]
        stored = self.rows(np.arange(start, self.starts[index + 1]))
        parts = self._parts(len(stored))
        patch_at = np.argsort(_places(len(stored)))
        means, variances = np.zeros((2, len(parts), self.width))
        for number, part in enumerate(parts):
            rows = stored[patch_at[part]]
            if len(stored) > LARGE_BAG:
                self._write(start + part[0], rows)
            means[number], variances[number] = _moments(torch.from_numpy(rows).float().numpy())
        shares = np.array([len(part) for part in parts]) / len(stored)
        mean = shares @ means
        self._moments[index] = np.array([mean, shares @ (variances + (means - mean) ** 2)])


def _places(patches: int) -> np.ndarray:
    """Returns where each patch of a bag is stored. Multiples of the golden ratio fall evenly between 0 and 1."""
    steps = np.arange(patches)
    return np.argsort(steps * _GOLDEN_RATIO % 1) if patches > LARGE_BAG else steps


def _moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the means and the variances, and overwrites the rows."""
    mean = rows.mean(0, np.float64)
    rows -= mean.astype(np.float32)
    return mean, np.einsum("nf,nf->f", rows, rows, dtype=np.float64) / len(rows)


def _survives_rounding(rows: np.ndarray) -> bool:
    """Whether the values fit in half precision, and its error is far below each feature's own variation."""
    if max(rows.max(), -rows.min()) > np.finfo(np.float16).max:
        return False
    sample = rows[evenly_spaced(len(rows), _ROWS_CHECKED)]
    spread = np.ptp(sample, axis=0)
    error = np.abs(sample.astype(np.float16) - sample).max(0)
    return len(sample) < _ROWS_CHECKED or bool(((error <= _MAX_ROUNDING * spread) | (spread == 0)).all())
