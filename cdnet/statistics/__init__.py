"""Metrics of predictions, with 95% confidence intervals that take the patient as the unit."""
