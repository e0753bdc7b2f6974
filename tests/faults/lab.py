"""A user's folder: eight slides, a sheet and a store, and the commands that lead from them to a prediction."""

import hashlib
import json
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.faults import process
from tests.slides.drawing import glass, texture, write_slide
from tests.support import computed, model_in_use, rows, write_sheet

PAIRS = (
    "pretrain.max_steps=2",
    "pretrain.batch_size=4",
    "pretrain.view_px=48",
    "pretrain.checkpoint_seconds=0",
    "mil.epochs=2",
    "mil.folds=2",
    "reading.workers=1",
    "split.test_fraction=0.25",
    "predict.top_tiles=0",
)
CLASSES = ("dark", "pale")
SHEET = [
    ("slide_id", "patient_id", "label", "grade", "donor", "clinic", "side"),
    *((f"S{n}", f"P{n}", CLASSES[n % 2], CLASSES[~n % 2], f"D{n}", f"C{n // 2}", "train") for n in range(6)),
    *((f"S{n}", f"P{n}", CLASSES[n % 2], CLASSES[~n % 2], f"D{n}", "C3", "test") for n in (6, 7)),
]
COMMANDS = ("run", "predict", "export")


def draw(path, seed):
    """A tile or two, whose shade gives the class away."""
    width = 1792 if seed in (2, 4) else 896
    picture = glass(width + 896, 896)
    picture[:, :width] = texture(width, 896, ((150, 80, 150), (220, 150, 195))[seed % 2], seed=seed)
    write_slide(path, picture)


@dataclass
class Lab:
    inputs: Path
    disk: Path
    """Holds all that is written."""
    pairs: tuple = ()

    def __post_init__(self):
        self.slides, self.sheet, self.new = self.inputs / "slides", self.inputs / "labels.csv", self.inputs / "new.svs"
        self.store, self.out, self.exported = self.disk / "store", self.disk / "out", self.disk / "exported"
        self.tmpdir, self.results = self.disk.with_name("tmp"), {}
        self.tmpdir.mkdir(exist_ok=True)

    def draw(self):
        self.slides.mkdir(parents=True)
        for seed, path in enumerate([*(self.slides / f"{row[0]}.svs" for row in SHEET[1:]), self.new]):
            draw(path, seed)
        write_sheet(self.sheet, SHEET)

    def cdnet(self, *arguments, fault=None):
        return process.cdnet(*arguments, tmpdir=self.tmpdir, fault=fault)

    @property
    def settings(self):
        return "--preset=tiny", *(f"--set={pair}" for pair in (*PAIRS, *self.pairs))

    @property
    def options(self):
        return "--store", self.store, *self.settings

    def run(self, fault=None):
        return self._noted("run", "--slides", self.slides, "--labels", self.sheet, *self.options, fault=fault)

    def predict(self, fault=None):
        """With this run's model, which need not be the one in use."""
        given = "--model", self.results["run"]["model"], "--slides", self.new, "--out", self.out
        return self._noted("predict", *given, *self.options, fault=fault)

    def export(self, fault=None):
        given = "--features", self.results["run"]["feature_set"], "--format=trident", "--out", self.exported
        return self._noted("export", *given, fault=fault)

    def gc(self, fault=None):
        return self.cdnet("gc", "--store", self.store, "--days=0", "--delete", fault=fault)

    def all_commands(self):
        """Returns the work that they did, with that of `predict` under its name."""
        for folder in (self.out, self.exported):
            shutil.rmtree(folder, ignore_errors=True)
        run, predict, _ = (computed(getattr(self, name)().result) for name in COMMANDS)
        work = run | {f"predict {stage}": number for stage, number in predict.items()}
        return {stage: number for stage, number in work.items() if number}

    def outcome(self):
        """All that a user gets, whichever attempts made it."""
        run, in_use = self.results["run"], Path(model_in_use(str(self.store)))
        model = contents(Path(run["model"]))
        return {
            "slides": [row | {"preview": _digest(Path(row["preview"]))} for row in rows(run["slides"])],
            "tiles": [_digest(Path(uri)) for uri in run["tiles"]],
            "encoder": _digest(Path(run["encoder"], "encoder.safetensors")),
            "features": [_digest(Path(uri)) for uri in run["features"]],
            "model": model,
            "in use": in_use.is_dir() and contents(in_use) == model,
            "predictions": [rows(run["predictions"]), rows(run["patient_predictions"]), run["metrics"]],
            "pictures in the report": Path(run["report"]).read_text().count("data:image"),
            "out": contents(self.out),
            "exported": contents(self.exported),
        }

    def _noted(self, command, *arguments, fault):
        if not (ended := self.cdnet(command, *arguments, fault=fault)).status:
            self.results[command] = ended.result
        return ended


def assert_nothing_was_made_twice(lab, undisturbed):
    made = Counter(file.parts[-3] for file in lab.store.glob("*/*/manifest-*.json"))
    once = Counter(file.parts[-3] for file in undisturbed.saved.glob("disk/store/*/*/manifest-*.json"))
    assert made == once
    for stage in ("tile", "pack", "embed"):
        results = [json.loads(file.read_text()) for file in lab.store.glob(f"runs/*/{stage}-0.json")]
        assert sum(result["work"]["computed"] for result in results) <= once[stage]
    assert len(list(lab.store.glob("projects/*/*/??????.json"))) == 2  # one split and one promotion


def contents(folder):
    """The record of `--out` is left out, since it depends on which attempts made the files."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != ".cdnet-out"]
    return {str(path.relative_to(folder)): _digest(path) for path in files}


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]
