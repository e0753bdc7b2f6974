"""The grids of a run's encoders, which are known before those are trained or joined."""

from collections.abc import Sequence

from cdnet.artifacts import encoders
from cdnet.config.layout import PatchLayout, tile_spec
from cdnet.geometry import IMAGE_PX, TILE_UM
from cdnet.graph.run import Run


def row_layouts(run: Run, parts: Sequence[str]) -> list[PatchLayout]:
    """Returns the layout of each network in one of `Plan.encoder_rows`.

    A published model that has not been fetched yet is taken to have its usual input size.
    """
    networks = []
    for part in parts:
        if settings := run.plan.pretrainings.get(part):
            networks.append(PatchLayout(TILE_UM / settings.grid / IMAGE_PX, settings.kind))
            continue
        for name in encoders.parts(part):
            stored = encoders.find(run, name)
            networks += encoders.layouts(stored.uri if stored else name)
    return networks


def check_grids(run: Run) -> None:
    """Refuses an encoder that cannot have the grid which the settings ask for."""
    for parts in run.plan.encoder_rows:
        tile_spec(row_layouts(run, parts), run.settings.tiling)
