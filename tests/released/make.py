"""Stores a sample of every format, for later releases to open. Run it with the release's own code on the path.

python tests/released/make.py tests/released/VERSION.tar.xz
"""

import json
import os
import signal
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import cv2
import numpy as np
import tifffile
import torch
from typer.testing import CliRunner

from cdnet.artifacts import feature_index
from cdnet.checkpoints import Checkpoints
from cdnet.cli.main import app
from cdnet.cluster.schedules import Choices
from cdnet.config.pretrain import TRANSFORMER_SIZES
from cdnet.mil import classifier_file
from cdnet.mil.ensemble import Ensemble
from cdnet.mil.linear import Linear
from cdnet.mil.networks import NETWORKS
from cdnet.mil.stack import Stack
from cdnet.mil.standardisation import Standardisation
from cdnet.slides.strokes import Stroke
from cdnet.store.edits import Edits, save_edits
from cdnet.store.outputs import open_storage

SIZE = {"width": 6, "heads": 1, "depth": 1}
"""In place of the tiny network's, so that the sample is small."""
PAIRS = ["pretrain.size=tiny", "pretrain.max_steps=3", "pretrain.batch_size=4", "pretrain.view_px=48"]
PAIRS += ["pretrain.prototypes=8", "pretrain.head_width=8", "pretrain.bottleneck_width=4", "pretrain.pack_quality=50"]
PAIRS += ["pretrain.checkpoint_seconds=0", "mil.folds=2", "mil.epochs=20", "mil.lr=0.01"]
FINISHED, UNFINISHED = "--set pretrain.encoder=cdnet-regions", "--set pretrain.encoder=vit@5x"
LABELS = "--labels slides/labels.csv"
COHORT = f"--slides slides {LABELS}"
POOLING = "--set mil.classifier=mean_pooling"
STUDY = f"study {COHORT} {FINISHED} {POOLING} --encoder cdnet-regions --encoder ./published@5x"
BAG = np.sin(np.arange(30, dtype=np.float32)).reshape(5, 6)
EDITED = SimpleNamespace(slide_id="s1", content="0" * 32)
EDITS = Edits([Stroke("remove", [(10, 20), (500, 20), (500, 300)])], excluded=True, reason="folded", number=1)
"""They are kept in a store of their own, so that they change no run."""


def cdnet(line):
    """Runs a command on the store in this folder."""
    name, *words = line.split()
    pairs = [] if name in ("runs", "models", "gc") else [f"--set={pair}" for pair in PAIRS]
    done = CliRunner().invoke(app, [name, *pairs, *words, "--store", "store", "--json"], catch_exceptions=False)
    if done.exit_code:
        raise SystemExit(done.output)
    return json.loads(done.stdout)


def draw(folder):
    folder.mkdir()
    rng, rows = np.random.default_rng(0), ["slide_id,patient_id,label"]
    for n in range(8):
        blobs = rng.normal(0, 8, (2, 4, 1)) + [(222, 150, 190), (170, 110, 190)][n % 2]
        picture = np.pad(cv2.resize(blobs.astype(np.uint8), (896, 448)), ((0, 64), (0, 0), (0, 0)), constant_values=243)
        options = {"tile": (256, 256), "compression": "jpeg", "compressionargs": {"level": 60}, "metadata": None}
        tifffile.imwrite(folder / f"s{n}.svs", picture, description="Aperio Image|MPP = 1.0", **options)
        rows.append(f"s{n},p{n},{'ab'[n % 2]}")
    os.truncate(folder / "s0.svs", 1 << 20)  # large enough for the store to remember its checksum
    (folder / "labels.csv").write_text("\n".join(rows))


def publish(folder):
    import timm

    sizes = {"embed_dim": 2, "depth": 1, "num_heads": 1}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)
    timm.models._hub.save_for_hf(model, folder, model_args=sizes, safe_serialization=True)


def classifiers(folder):
    """One of each kind, and its logits. Their weights repeat, since trained ones do not compress."""
    folder.mkdir()
    width = BAG.shape[1]

    def pattern(*shape):
        return (torch.arange(np.prod(shape)) % 13 - 6).reshape(shape) / 16

    mean, gain = torch.full((1, width), 0.25), torch.full((1, width), 2.0)
    linear = Linear(*(part.numpy() for part in (mean, gain, pattern(1, width, 2), pattern(1, 2))))
    for name, kind in (NETWORKS | {"mean_pooling": None}).items():
        stacks = []
        if kind:
            network = kind(width, 2).eval()
            weights = pattern(1, sum(parameter.numel() for parameter in network.parameters()))
            stacks.append(Stack(network, weights, Standardisation(mean, gain, pattern(1, 2, width), pattern(1, 2))))
        ensemble = Ensemble(stacks, {"mean_pooling": linear}, {"model": np.full((len(stacks) + 1, 1), 0.5)})
        classifier_file.save(ensemble, folder / f"{name}.safetensors")
        yield name, ensemble.score(BAG).logits.tolist()


def interrupt():
    save = Checkpoints.save
    Checkpoints.save = lambda *given: (save(*given), os.kill(os.getpid(), signal.SIGTERM))
    with suppress(SystemExit):
        cdnet(f"pretrain {COHORT} {UNFINISHED}")
    for older in sorted(Path("store/checkpoints").rglob("*.safetensors"))[:-1]:
        older.unlink()


def fill():
    TRANSFORMER_SIZES["tiny"] = SIZE
    draw(Path("slides"))
    publish(Path("published"))
    cdnet(f"pretrain {COHORT} {FINISHED}")  # a pipeline's task would not have our size
    result = cdnet(f"run {COHORT} {FINISHED}") | {"finished": FINISHED, "unfinished": UNFINISHED}
    result["refused"] = cdnet(f"run {COHORT} {FINISHED} {POOLING}")
    cdnet(f"models promote {result['refused']['run']}")
    result["models"] = cdnet("models rollback")
    result["predicted"] = cdnet("predict --slides slides/s1.svs --set predict.top_tiles=0")
    for layout in ("clam", "trident", "stamp"):
        cdnet(f"export --features {result['feature_set']} --format {layout} --out {layout} {LABELS}")
    with patch.object(feature_index, "may_be_remembered", return_value=True):  # These files are too small and new.
        result["imported"] = cdnet(f"evaluate --features stamp {LABELS} {POOLING}")
    result["study"] = cdnet(STUDY)
    Path("scales.csv").write_text("slide_id,mpp\n" + "".join(f"s{n},0.1\n" for n in range(8)))
    cdnet("tile --slides slides --labels scales.csv")  # no tile fits, so every slide is empty
    cdnet("tile --slides slides/s1.svs --out results")
    save_edits(open_storage("edited"), EDITED, replace(EDITS, number=0), result["run"], origin=(10, 20))
    interrupt()
    result["runs"] = cdnet("runs --last 100")["runs"]
    result["logits"] = dict(classifiers(Path("classifiers")))
    times = {"cron": "0 2 * * MON", "timezone": "Europe/Paris", "cluster_timezone": "UTC"}
    choices = Choices(format="cdnet schedule", **times, experiment="cdnet", cluster={"gpus": 4})
    Path("schedule.json").write_text(choices.as_description())
    Path("result.json").write_text(json.dumps(result).replace(f"{Path.cwd()}/", "@/"))


if __name__ == "__main__":
    sample = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        fill()
        with tarfile.open(sample, "w:xz") as archive:
            archive.add(".")
