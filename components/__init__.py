"""One Kubeflow component for each stage. Import them as `cdnet.components`."""

SETTINGS_VARIABLE = "CDNET_COMPILED_SETTINGS"
"""Pairs that were given when the pipeline was compiled. A run's own `settings` override them."""
