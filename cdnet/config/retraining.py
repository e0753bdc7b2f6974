"""Settings for retraining and promotion."""

from cdnet.config.section import Section


class RetrainingSettings(Section):
    pass
