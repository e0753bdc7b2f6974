"""One function for each box of the pipeline. A task with nothing to compute never imports torch."""

import os

# OpenMP's idle threads spin for milliseconds, on cores that the decoders or another run need. Set before torch loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
