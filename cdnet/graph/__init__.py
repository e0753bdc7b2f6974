"""The order of the stages, and the plan, results and history of a run. Nothing here knows what a stage computes."""

import os

# OpenMP's idle threads spin for milliseconds, on cores that the decoders need. This must be set before torch loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
