"""Indexing slides' tiles, and reading their pixels for later steps."""
