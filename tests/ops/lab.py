"""A cohort that grows, and runs on it in this process."""

from dataclasses import dataclass, field
from pathlib import Path

from cdnet.config.settings import load_settings
from cdnet.graph.monitor import monitored
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from tests.slides.drawing import glass, texture, write_slide
from tests.support import run_stages, write_sheet

CLASSES = ("dark", "pale")
FIRST, ALL = 24, 48
QUICK = (
    "pretrain.max_steps=2",
    "pretrain.batch_size=4",
    "mil.epochs=4",
    "mil.lr=0.01",
    "mil.folds=2",
    "reading.workers=1",
    "split.test_fraction=0.5",
    "retrain.min_patients=10",
    "retrain.margin=0.4",
)


def draw(folder):
    """One tile a patient, whose shade gives the class away."""
    for number in range(ALL):
        picture = glass(1792, 896)
        shade = (150, 80, 150) if number % 2 == 0 else (220, 150, 195)
        picture[:, :896] = texture(896, 896, shade, seed=number)
        write_slide(folder / f"S{number:02}.svs", picture)


def sheet_rows(patients, swapped=()):
    rows = [(f"S{n:02}", f"P{n:02}", CLASSES[(n + (n in swapped)) % 2]) for n in patients]
    return [("slide_id", "patient_id", "label"), *rows]


@dataclass
class Lab:
    slides: Path
    store: Path
    heard: list = field(default_factory=list)

    def prepare(self, *pairs, patients=range(FIRST), swapped=(), rows=None, dry=False, **request):
        sheet = write_sheet(self.store.with_suffix(".csv"), rows or sheet_rows(patients, swapped))
        settings = load_settings("tiny", pairs=[*QUICK, "retrain.encoder=never", *pairs])
        slides = [str(self.slides / f"S{number:02}.svs") for number in patients]
        return prepare(Request("run", str(self.store), settings, slides, str(sheet), **request), self.heard.append, dry)

    def train(self, *pairs, **cohort):
        return trained(self.prepare(*pairs, **cohort))

    def run(self, *pairs, **cohort):
        return judged(self.train(*pairs, **cohort))


def trained(run):
    with monitored(run):
        run_stages(run, *run.plan.stages[: run.plan.stages.index("report")])
    return run


def judged(run):
    with monitored(run):
        run_stages(run, "promote")
    result = run.result()
    return result | result.get("promotion", {})
