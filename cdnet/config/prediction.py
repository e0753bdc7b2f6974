"""Settings for prediction."""

from cdnet.config.section import Section


class PredictionSettings(Section):
    pass
