"""A stored model on new slides."""
