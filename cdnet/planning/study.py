"""What a study compares, and the runs that it is made of."""

from dataclasses import dataclass, replace
from typing import Any, Self

from cdnet.artifacts import encoders
from cdnet.config.pretrain import TRAINED
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.events import Listener
from cdnet.graph.plan import Goal
from cdnet.graph.run import Run
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.store.records import Record
from cdnet.store.uris import absolute, is_folder

MAX_ROWS = 100


class Design(Record):
    FORMAT = "study design"
    rows: list[list[str]]
    """Each row's encoder, or the two of its fusion."""
    table: str | None

    @property
    def names(self) -> list[str]:
        return ["+".join(parts) for parts in self.rows]

    @property
    def trained(self) -> list[str]:
        return list(dict.fromkeys(part for parts in self.rows for part in parts if part in TRAINED))

    @property
    def given(self) -> list[str]:
        return list(dict.fromkeys(part for parts in self.rows for part in parts if part not in TRAINED))


@dataclass(frozen=True)
class Study:
    run: Run
    design: Design

    @classmethod
    def start(cls, request: Request, table: str | None, listener: Listener, dry: bool = False) -> Self:
        """`request.encoders` are the rows."""
        if len(request.encoders) > MAX_ROWS:
            raise Refusal(f"A study of {len(request.encoders):,} encoders is above the limit of {MAX_ROWS}.")
        design = Design(rows=[list(parts) for parts in dict.fromkeys(map(_parts, request.encoders))], table=table)
        run = prepare(replace(request, goal="study", encoders=design.given), listener, dry)
        if not dry:
            run.store.storage.create(_design_name(run), design.dump())
        return cls(run, design)

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(run, Design.parse(run.store.storage.read(name := _design_name(run)) or b"", name))

    def training(self, number: int) -> Run:
        return self.member(f"pretrain-{number}", "pretrain", settings=self.settings_for(self.design.trained[number]))

    def embedding(self) -> Run:
        trained = {
            name: self.training(number).receipts("pretrain", required=True)[0].results["encoder"]
            for number, name in enumerate(self.design.trained)
        }
        names = ["+".join(trained.get(part, part) for part in parts) for parts in self.design.rows]
        return self.member("embed", "embed", encoders=names)

    def evaluations(self) -> list[Run]:
        """One for each row."""
        run = self.embedding()
        stored = [tuple(encoder.values()) for encoder in run.receipts("pretrain")[0].results["encoders"]]
        # Two spellings of one encoder have one feature set.
        sets = dict(zip(dict.fromkeys(stored), run.receipts("collect")[0].results["feature_sets"], strict=True))
        return [self.member(f"row-{at}", "evaluate", features=sets[encoder]) for at, encoder in enumerate(stored)]

    def settings_for(self, trained: str) -> Settings:
        settings = self.run.settings
        return settings.model_copy(update={"pretrain": settings.pretrain.model_copy(update={"encoder": trained})})

    def member(self, name: str, goal: Goal, **changes: Any) -> Run:
        """A run on the study's slides and split. It does not try again the slides that could not be tiled."""
        plan, failures = self.run.plan, self.run.failures("tile")
        slides = [s.model_copy(update={"unreadable": failures.get(s.slide_id, s.unreadable)}) for s in plan.slides]
        fields = {"run_id": f"{plan.run_id}-{name}", "goal": goal, "slides": slides, "encoders": []} | changes
        return Run(plan.model_copy(update=fields), self.run.listener)


def _parts(name: str) -> tuple[str, ...]:
    first, _, second = (text.strip() for text in name.partition("+"))
    parts = [first, second] if first.lower() in TRAINED and second else encoders.parts(name.strip())
    return tuple(part.lower() if part.lower() in TRAINED else _given(part) for part in parts)


def _given(part: str) -> str:
    if len(encoders.parts(part)) > 1 and not is_folder(absolute(part)):
        raise Refusal(f"A fusion joins two encoders, so its second cannot be {part}.")
    return encoders.check(part)


def _design_name(run: Run) -> str:
    return f"runs/{run.plan.run_id}/design.json"
