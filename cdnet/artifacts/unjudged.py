"""Recognising version 1 of the features table, which has a row for every patch of a tile, glass included."""

from cdnet.artifacts.feature_set import Features
from cdnet.exchange.files import is_from_another_tool
from cdnet.store import tables

UNJUDGED = "were made by cdnet 0.3.0 or earlier, which kept patches of glass and ink and those outside the regions"


def has_unjudged_patches(features: Features, rows_per_tile: float) -> bool:
    """Returns whether the features may include patches that are not tissue. Whole tiles were always filtered."""
    if rows_per_tile == 1:
        return False
    files = sorted({bag.file for bag in features.bags.values()})
    if features.members:  # The files of a feature set are all of one version.
        files = files[:1]
    paths = [features.path_of(file) for file in files]
    return any(tables.table_facts(path).get("version") == "1" for path in paths if not is_from_another_tool(path))
