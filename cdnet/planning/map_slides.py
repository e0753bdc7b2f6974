"""Matches the slides that were given beside stored features, for heat maps, to those features."""

from collections.abc import Sequence
from functools import partial

from cdnet.artifacts.placed_features import PlacedFeatures
from cdnet.artifacts.run_features import features_of, origin_of
from cdnet.cohort.matching import match
from cdnet.cohort.sheet import Row
from cdnet.errors import Refusal
from cdnet.geometry import TILE_MPP
from cdnet.graph.run import Run
from cdnet.planning.sheets import caution
from cdnet.slide_io import inventory
from cdnet.wording import count, examples


def match_map_slides(run: Run, places: Sequence[str], named: Sequence[str]) -> dict[str, str]:
    """Returns the path of each slide that can have a heat map, by the id that its features have.

    `named` has the slides' names as the sheets write them.
    """
    features = features_of(run)
    found = inventory.find(places, run.settings.storage, partial(caution, run), named)
    files = {file.slide_id: file.path for file in found}
    matched, _ = match(
        files, [Row(name, line=line, sheet="the features") for line, name in enumerate(features.bags, 1)]
    )
    paths = {row.slide: files[slide_id] for slide_id, rows in matched.items() for row in rows}
    if not paths:
        raise Refusal(
            f"No slide has the name of any of the features. The slides are {examples([*files], 3)}, and the features "
            f"are of {examples([*features.bags], 3)}. Rename them alike, or leave out --slides."
        )
    if features.members:  # A feature set has coordinates, and previews to draw on.
        return paths
    if missing := [name for name in features.bags if name not in paths]:
        run.note(f"No slide is given for {count(len(missing), 'feature file')}, so no heat map: {examples(missing)}")
    return {name: paths[name] for name in _with_coordinates(run, paths)}


def _with_coordinates(run: Run, paths: dict[str, str]) -> list[str]:
    """Returns the slides whose features say where their patches lie. It asks for a patch size that none states."""
    placed = PlacedFeatures(features_of(run), origin_of(run).patch_um)
    located = []
    unlocated = []
    for name in filter(paths.__contains__, placed.slide_ids):
        grid = placed.grid(name, TILE_MPP)  # Any scale will do here. The true one is read when the map is drawn.
        if grid.xy is None:
            unlocated.append(name)
        elif grid.size:
            located.append(name)
        else:
            raise Refusal(
                f"A heat map needs the size of the patches, which the features of {name} do not state. "
                "Give their side in µm with --patch-um. For example, 256 px at 20× is 128 µm."
            )
    cause = f"The features of {examples(unlocated)} have no coordinates of patches, so they can have no heat maps."
    if not located:
        raise Refusal(f"{cause} Leave out --slides.")
    if unlocated:
        caution(run, cause)
    return located
