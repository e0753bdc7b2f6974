"""Sparing repeated work on the CPU the cost of fresh pages."""

import torch


def keep_freed_memory() -> None:
    """Freeing a large block teaches glibc to keep all smaller ones (mallopt(3), M_MMAP_THRESHOLD)."""
    torch.empty(31 << 20, dtype=torch.uint8)
