"""The features that a run works on: those that it was given, or else those that it made."""

from collections.abc import Sequence

from cdnet.mil.bags import Bags
from cdnet.stages.feature_set import Features, open_features
from cdnet.stages.run import Run, Slide


def features_of(run: Run) -> Features:
    if not run.features:
        uri = run.plan.features or run.receipts("collect", required=True)[0].results["feature_set"]
        run.features = open_features(uri)
    return run.features


def open_bags(run: Run, slides: Sequence[Slide]) -> Bags:
    listed = features_of(run).bags
    return Bags({slide.slide_id: listed[slide.slide_id] for slide in slides}, run.store.objects.workspace("scratch"))
