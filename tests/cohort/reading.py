"""Sheets that are written as text, read and joined as a run does it."""

from dataclasses import dataclass

from cdnet.cohort.matching import slides_named
from cdnet.config.settings import load_settings
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.planning.prepare import describe
from cdnet.planning.request import Request, new_plan
from cdnet.planning.sheets import read_sheets, rows_of


@dataclass
class Read:
    rows: dict
    slides: dict
    warnings: list
    said: str

    @property
    def labels(self):
        return [row.label for row in self.rows.values()]

    def values(self, column):
        return [slide.clinical[column] for slide in self.slides.values()]


def table(**columns):
    """A sheet with these columns, whose slides are s00, s01 and so on, each of its own patient."""
    rows = enumerate(zip(*columns.values(), strict=True))
    lines = [["slide_id", "patient_id", *columns], *([f"s{n:02}", f"p{n:02}", *map(str, row)] for n, row in rows)]
    return "".join(";".join(line) + "\n" for line in lines)


def read(folder, sheets, *pairs, training=True, slides=None):
    paths = []
    for name, text in ({"labels.csv": sheets} if isinstance(sheets, str) else sheets).items():
        (folder / name).write_text(text, encoding="utf-8")
        paths.append(str(folder / name))
    settings = load_settings(pairs=pairs)
    events = []
    run = Run(new_plan(Request("run" if training else "predict", str(folder / "store"), settings)), events.append)
    combined = read_sheets(paths, settings, training) if paths else None
    slides = slides or slides_named(combined.rows)
    rows = rows_of(run, slides, combined, training)
    run.plan.slides = [PlannedSlide(slide_id=name, content=name) for name in slides]
    describe(run, rows, splits=False)
    planned = {slide.slide_id: slide for slide in run.plan.slides}
    return Read(rows, planned, run.plan.warnings, "\n".join(event.text for event in events))
