"""Runs soma's MIL preset, with ABMIL and its defaults. `benchmarks.soma` runs this in soma's own environment.

python peer_soma.py FOLDER classification|regression [EPOCHS]

FOLDER holds dataset.csv, splits.csv and either bags.npz or a folder `features` with a file for each slide.
"""

import dataclasses
import json
import sys
import time
from pathlib import Path

import numpy as np
import soma
from soma.config import CohortConfig, FeaturesConfig, RunConfig
from torch.optim.optimizer import register_optimizer_step_post_hook

folder = Path(sys.argv[1])
config = dataclasses.replace(
    getattr(soma.presets, f"mil_{sys.argv[2]}")("phikon", "abmil"),
    features=FeaturesConfig(),  # The features are given, so the preset's encoder is dropped.
    cohort=CohortConfig(folder / "dataset.csv", folder / "splits.csv"),
    run=RunConfig(output_dir=folder / "runs"),
)
if sys.argv[3:]:
    config = dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, max_epochs=int(sys.argv[3])))
if (folder / "features").is_dir():
    source = soma.data.from_directory(folder / "features")
else:
    source = soma.data.from_arrays(dict(np.load(folder / "bags.npz")))
steps = []
register_optimizer_step_post_hook(lambda *_: steps.append(time.process_time()))
result = soma.Pipeline(config, source=source).run()
found = {"summary": result.summary, "run_dir": str(result.run_dir), "cpu_seconds_at_steps": steps}
(folder / "result.json").write_text(json.dumps(found))
