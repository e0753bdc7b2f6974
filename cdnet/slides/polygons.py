"""From a mask to polygons and back."""

from collections.abc import Sequence

import numpy as np
import shapely


def trace(mask: np.ndarray) -> list[shapely.Polygon]:
    """Returns the pieces of a mask, in pixels and largest first. They follow the pixels' edges, as `fill` needs."""
    horizontal = _horizontal_edges(mask)
    vertical = _horizontal_edges(mask.T)[..., ::-1]
    faces = shapely.get_parts(shapely.polygonize(shapely.linestrings(np.concatenate([horizontal, vertical]))))
    # The edges also enclose the holes.
    x, y = shapely.get_coordinates(shapely.point_on_surface(faces)).astype(int).T
    return sorted(faces[mask[y, x]], key=lambda piece: -piece.area)


def _horizontal_edges(mask: np.ndarray) -> np.ndarray:
    """Returns both ends of each horizontal edge, (N, 2, 2). An edge ends wherever it meets a vertical one."""
    steps = np.diff(np.pad(mask, 1).view(np.int8), axis=0)
    edges = []
    for direction in (1, -1):
        y, x = np.nonzero(np.diff(steps == direction, axis=1))
        edges.append(np.stack([x, y], axis=1).reshape(-1, 2, 2))
    return np.concatenate(edges)


def fill(areas: Sequence[shapely.Geometry], step: float, height: int, width: int) -> np.ndarray:
    """Returns which pixels of side `step` have their centre in one of the polygons, or in any loop of one.

    It counts the outlines that each row crosses, which is far quicker than testing millions of points.
    """
    rings = shapely.get_rings(shapely.orient_polygons(shapely.get_parts(np.array(areas, object))))
    points, ring_of_point = shapely.get_coordinates(rings, return_index=True)
    points = points / step - 0.5  # Pixel centres are now at whole numbers.
    is_edge = ring_of_point[:-1] == ring_of_point[1:]
    x0, y0 = points[:-1][is_edge].T
    x1, y1 = points[1:][is_edge].T

    first_row, end_row = np.ceil(np.sort([y0, y1], axis=0)).clip(0, height).astype(int)
    n_rows = end_row - first_row
    edge = np.repeat(np.arange(len(n_rows)), n_rows)
    row = np.arange(len(edge)) + (end_row - n_rows.cumsum())[edge]
    rise = (y1 - y0)[edge]
    x = x0[edge] + (row - y0[edge]) * (x1 - x0)[edge] / rise

    crossings = np.zeros((height, width + 1), np.int16)
    np.add.at(crossings, (row, np.ceil(x).clip(0, width).astype(int)), np.sign(rise).astype(np.int16))
    return crossings[:, :width].cumsum(axis=1, dtype=np.int16) != 0
