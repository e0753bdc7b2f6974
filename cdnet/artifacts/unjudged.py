"""Features that have a row for every patch of a tile, glass included, as version 1 of their table does."""

from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.imported_features import is_from_another_tool
from cdnet.store import tables

UNJUDGED = "were made by cdnet 0.3.0 or earlier, which kept patches of glass and ink and those outside the regions"


def has_unjudged_patches(features: Features, rows_per_tile: int) -> bool:
    """An encoder with one row for a tile never had any, since tiles were always judged."""
    if rows_per_tile == 1:
        return False
    files = sorted({bag.file for bag in features.bags.values()})
    if features.members:  # The files of a feature set are all of one version.
        files = files[:1]
    paths = [features.path_of(file) for file in files]
    return any(tables.table_facts(path).get("version") == "1" for path in paths if not is_from_another_tool(path))
