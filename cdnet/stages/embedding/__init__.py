"""Encoders, and the features that they make or that come from elsewhere."""
