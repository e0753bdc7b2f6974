"""Decoders that write straight into the memory of a CUDA device."""
