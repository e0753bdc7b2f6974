"""Typed settings: one module for each section, combined in `settings`."""

DEFAULT_PRESET = "tcga-lung"
DEFAULT_STORE = "./cdnet-store"
