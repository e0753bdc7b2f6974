"""Typed settings: one module a section, joined in `settings`."""

DEFAULT_PRESET = "tcga-lung"
DEFAULT_STORE = "./cdnet-store"
