"""Training an encoder on a run's packs, on one machine or as a TrainJob."""
