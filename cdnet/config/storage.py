"""Settings for fetching and caching slides. None of them changes a result."""

from pydantic import Field

from cdnet.config.section import Section


class StorageSettings(Section):
    slide_cache_gb: float = Field(40.0, gt=0)
    """The size limit, in GB, of a task's cache of downloaded slides in $TMPDIR. It uses at most half the free space."""

    gdc_folder: str | None = None
    """Where a GDC manifest's files are, as ID/FILENAME. Default: beside the manifest, or else TCGA's public bucket."""
