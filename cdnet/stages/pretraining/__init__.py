"""Packs, and training an encoder on them, on one machine or as a TrainJob."""
