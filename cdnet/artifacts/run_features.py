"""The features that a run works on: those that it was given, or else those that it made."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cdnet.artifacts.feature_set import Features, open_features
from cdnet.artifacts.slide_bags import Group
from cdnet.exchange.origin import Origin
from cdnet.graph.run import Run
from cdnet.mil.bags import BagInfo, Bags
from cdnet.store import copies

if TYPE_CHECKING:
    from cdnet.mil.training_bags import TrainingBags

_FILES_AT_ONCE = 32


def features_of(run: Run, remember: bool = False) -> Features:
    if not run.features:
        uri = run.plan.features or run.output("collect")["feature_set"]
        run.features = open_features(uri, run.store.storage, remember)
    return run.features


def origin_of(run: Run) -> Origin:
    return run.plan.origin or features_of(run).set_origin


def open_training_bags(run: Run, groups: Sequence[Group]) -> "TrainingBags":
    """Deletes the copy of each remote file as soon as it is in the scratch file, so the disk never holds both."""
    from cdnet.mil.training_bags import TrainingBags  # This imports torch.

    return TrainingBags(*_layout(run, groups), on_file_read=copies.release)


def each_bag(run: Run, groups: Sequence[Group]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each group's index in the list and its bag. They come file by file, so only a few files are open."""
    listed = features_of(run).bags
    by_file = defaultdict(list)
    for index, group in enumerate(groups):
        by_file[listed[group[0].slide_id].file].append(index)
    files = list(by_file.values())
    for first in range(0, len(files), _FILES_AT_ONCE):
        indices = [index for file in files[first : first + _FILES_AT_ONCE] for index in file]
        bags = Bags(*_layout(run, [groups[index] for index in indices]))
        for number, index in enumerate(indices):
            yield index, bags[number]


def _layout(run: Run, groups: Sequence[Group]) -> tuple[dict[str, BagInfo], Path, list[int]]:
    """Returns the arguments of `Bags`."""
    listed = features_of(run).bags
    wanted = {slide.slide_id: listed[slide.slide_id] for group in groups for slide in group}
    return wanted, run.store.storage.workspace("scratch"), [len(group) for group in groups]
