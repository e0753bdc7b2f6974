"""Self-supervised pre-training: packs of tiles in, an encoder out."""
