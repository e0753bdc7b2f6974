"""Readers that run on the CPU, behind the one interface in `base`."""
