"""The tile that every stage shares: one square of tissue, read once."""

TILE_UM = 448.0
"""The side of a tile on the glass, in µm."""

TILE_PX = 896
"""The side of a tile as it is read, in pixels. This is the 20× detail view."""

TILE_MPP = TILE_UM / TILE_PX

CONTEXT_FACTOR = 4
"""The 5× context view is the mean of blocks of this many detail pixels a side."""
