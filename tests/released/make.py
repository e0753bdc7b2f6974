"""Stores a sample of every format, for later releases to open. Run it with the release's own code on the path.

python tests/released/make.py tests/released/COMMIT.tar.xz
"""

import json
import os
import signal
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import tifffile

from cdnet.config.settings import load_settings
from cdnet.models.description import TRANSFORMER_SIZES
from cdnet.pretrain.checkpoints import Checkpoints
from cdnet.stages import flows
from cdnet.stages.prepare import Request, prepare

SIZE = {"width": 6, "heads": 1, "depth": 1}
"""In place of the tiny network's, so that the sample is small."""
PAIRS = ["pretrain.size=tiny", "pretrain.max_steps=3", "pretrain.batch_size=4", "pretrain.view_px=48"]
PAIRS += ["pretrain.prototypes=8", "pretrain.head_width=8", "pretrain.bottleneck_width=4", "pretrain.pack_quality=50"]
PAIRS += ["pretrain.checkpoint_seconds=0", "mil.folds=2", "mil.epochs=20", "mil.lr=0.01"]
UNFINISHED = "pretrain.seed=1"


def carry_out(folder, goal, *pairs, **inputs):
    request = Request(goal, str(folder / "store"), load_settings(pairs=[*PAIRS, *pairs]), **inputs)
    flows.execute(run := prepare(request, lambda _: None))
    return run.result()


def draw(folder):
    rng, rows = np.random.default_rng(0), ["slide_id,patient_id,label"]
    for n in range(8):
        blobs = rng.normal(0, 12, (7, 14, 1)) + [(222, 150, 190), (170, 110, 190)][n % 2]
        picture = np.pad(cv2.resize(blobs.astype(np.uint8), (896, 448)), ((0, 64), (0, 0), (0, 0)), constant_values=243)
        options = {"tile": (256, 256), "compression": "jpeg", "compressionargs": {"level": 60}, "metadata": None}
        tifffile.imwrite(folder / f"s{n}.svs", picture, description="Aperio Image|MPP = 1.0", **options)
        rows.append(f"s{n},p{n},{'ab'[n % 2]}")
    (folder / "labels.csv").write_text("\n".join(rows))


def main(folder):
    TRANSFORMER_SIZES["tiny"] = SIZE
    (folder / "slides").mkdir()
    draw(folder / "slides")
    slides, labels = [str(folder / "slides")], str(folder / "slides/labels.csv")
    result = carry_out(folder, "pretrain", slides=slides, labels=labels)
    result |= carry_out(folder, "embed", slides=slides, encoders=[result["encoder"]])
    result |= carry_out(folder, "evaluate", features=result["feature_set"], labels=labels)
    (folder / "result.json").write_text(json.dumps(result).replace(f"{folder}/", "@/"))

    save = Checkpoints.save
    Checkpoints.save = lambda *given: (save(*given), os.kill(os.getpid(), signal.SIGTERM))
    with suppress(SystemExit):
        carry_out(folder, "pretrain", UNFINISHED, slides=slides, labels=labels)
    with tarfile.open(sys.argv[1], "w:xz") as archive:
        archive.add(folder, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
