"""The features that a run works on: those that it was given, or else those that it made."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cdnet.artifacts.feature_set import Features, open_features
from cdnet.exchange.origin import Origin
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.mil.bags import Bags

_FILES_AT_ONCE = 32


def features_of(run: Run) -> Features:
    if not run.features:
        uri = run.plan.features or run.output("collect")["feature_set"]
        run.features = open_features(uri)
    return run.features


def origin_of(run: Run) -> Origin:
    return run.plan.origin or Origin(maker=features_of(run).maker)


def open_bags(run: Run, slides: Sequence[PlannedSlide]) -> Bags:
    listed = features_of(run).bags
    return Bags({slide.slide_id: listed[slide.slide_id] for slide in slides}, run.store.storage.workspace("scratch"))


def each_bag(run: Run, slides: Sequence[PlannedSlide]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each slide's index in the list and its bag. They come file by file, so only a few files are open."""
    listed = features_of(run).bags
    by_file = defaultdict(list)
    for index, slide in enumerate(slides):
        by_file[listed[slide.slide_id].file].append(index)
    groups = list(by_file.values())
    for first in range(0, len(groups), _FILES_AT_ONCE):
        indices = [index for group in groups[first : first + _FILES_AT_ONCE] for index in group]
        bags = open_bags(run, [slides[index] for index in indices])
        for number, index in enumerate(indices):
            yield index, bags[number]
