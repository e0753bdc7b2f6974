"""Where slides are fetched from, and how many are kept at hand. None of it changes a result."""

from pydantic import Field

from cdnet.config.section import Section


class StorageSettings(Section):
    slide_cache_gb: float = Field(40.0, gt=0)
    """The most that a task keeps of a bucket's slides under $TMPDIR. It never takes over half of the free space."""

    gdc_folder: str | None = None
    """Where a GDC manifest's files lie, as ID/FILENAME. By default beside the manifest, else TCGA's public bucket."""
