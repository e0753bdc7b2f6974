"""Typed settings: one module a section, joined in `settings`."""
