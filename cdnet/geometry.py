"""The tile that every stage shares: one square of tissue, read once."""

TILE_UM = 448.0
"""Side of a tile on the glass."""

TILE_PX = 896
"""Side of a tile as it is read: the 20× detail view."""

TILE_MPP = TILE_UM / TILE_PX

CONTEXT_FACTOR = 4
"""The 5× context view is the mean of blocks of this many detail pixels a side."""
