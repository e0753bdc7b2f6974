"""Settings for working from a bucket."""

from cdnet.config.section import Section


class StorageSettings(Section):
    pass
