"""The report step: gathers what the run found, and what a reader must know before trusting it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cdnet.config.encoders import DESCRIPTION_FILE
from cdnet.config.settings import flatten
from cdnet.events import count
from cdnet.pretrain.job import HEALTH_FILE
from cdnet.report.page import Findings, Rows, render
from cdnet.stages.evaluate import features_of
from cdnet.stages.lineage import Lineage
from cdnet.stages.model import ModelCard
from cdnet.stages.run import Plan, Receipt, Run, tally
from cdnet.store import tables
from cdnet.store.keys import digest

VERSION = 1
FILE = "report.html"
_PREVIEWS = 8
_FEW_PATIENTS = 30


def report(run: Run) -> str:
    """Returns the report's URI."""
    findings = _findings(run)

    def write(folder: Path) -> None:
        shown = [row for row in findings.slides if row["preview"] and Path(row["preview"]).is_file()]
        sample = shown[:: max(1, len(shown) // _PREVIEWS)][:_PREVIEWS]
        previews = [(row["slide_id"], Path(row["preview"]).read_bytes()) for row in sample]
        (folder / FILE).write_text(render(findings, previews), encoding="utf-8")

    output, computed = run.store.ensure("report", digest(VERSION, findings), write)
    run.record("report", Receipt(work=tally(int(computed), int(not computed)), results={"report": output.uri(FILE)}))
    return output.uri(FILE)


def _findings(run: Run) -> Findings:
    plan, results = run.plan, run.receipts("evaluate", required=True)[0].results
    card, predictions = ModelCard.at(results["model"]), _rows(results["predictions"])
    settings: dict[str, Any] = {"split": str(plan.scheme), "mil": card.mil.model_dump()}
    slides, health, encoder = Rows(), Rows(), "The features were made elsewhere."
    if card.encoder and card.tiling:
        features = features_of(run)
        assert features.encoder
        slides, health = _rows(features.slides_table), _rows(Path(features.encoder.uri, HEALTH_FILE))
        parts = json.loads(Path(results["model"], DESCRIPTION_FILE).read_bytes())["parts"]
        encoder = f"{' joined with '.join(part['name'] for part in parts)}, digest {card.encoder}."
        settings |= {"tiling": card.tiling.model_dump(), "pretrain": parts[0].get("recipe") or {}}
    lineage = Lineage.at(results["model"])
    return Findings(
        project=str(plan.project),
        split=str(plan.scheme),
        classes=card.classes,
        metrics=results["metrics"],
        predictions=predictions,
        validation_loss=card.validation_loss,
        encoder=encoder,
        protocol=list(_protocol(plan, lineage)),
        cautions=list(_cautions(plan, lineage, predictions, slides)),
        slides=slides,
        health=health,
        settings=dict(flatten(settings)),
    )


def _rows(uri: str | Path | None) -> Rows:
    return tables.read_table(Path(uri)).to_pylist() if uri and Path(uri).is_file() else []


def _seen_in_pretraining(plan: Plan, lineage: Lineage) -> int:
    assert plan.scheme
    tested = plan.scheme.tested
    return len({s.case.patient for s in plan.slides if s.case and s.case.side in tested and lineage.knows(s)})


def _protocol(plan: Plan, lineage: Lineage) -> Iterator[str]:
    assert plan.scheme
    if plan.scheme.outer_folds:
        yield f"Each patient was tested once, in one of {plan.scheme.outer_folds} folds; the figures pool the folds."
    unit = "patient" if all(slide.patient for slide in plan.slides if slide.case) else "slide"
    yield f"No {unit} is on both sides. Epochs, calibration and thresholds were chosen on training {unit}s alone."
    if not _seen_in_pretraining(plan, lineage):
        if lineage.complete and not lineage.nameless:
            yield "No test patient was among those that the encoder was pre-trained on."
        elif lineage.complete:
            yield (
                f"The encoder was pre-trained on no test slide, but {count(len(lineage.nameless), 'slide')} that it "
                "learnt from had no named patient: check that they are not from test patients."
            )
        else:
            yield "What the encoder was pre-trained on is not on record here: check that it leaves out these slides."
    yield "Intervals count patients, not slides. They show the uncertainty of this test set, not that of retraining."


def _cautions(plan: Plan, lineage: Lineage, predictions: Rows, slides: Sequence[dict[str, Any]]) -> Iterator[str]:
    assert plan.scheme
    if seen := _seen_in_pretraining(plan, lineage):
        shared = "The folds share one label-free encoder. It" if plan.scheme.outer_folds else "The encoder"
        yield f"{shared} was pre-trained, without labels, on slides of {count(seen, 'test patient')}."
    if lineage.caveat:
        yield lineage.caveat
    if (patients := len({row["patient_id"] for row in predictions if row["split"] == "test"})) < _FEW_PATIENTS:
        yield f"With {count(patients, 'test patient')}, read the intervals rather than the values."
    labels_of, patients_of = defaultdict(set), set()
    for case in (slide.case for slide in plan.slides if slide.case and slide.case.site):
        labels_of[case.site].add(case.label)
        patients_of.add(case.patient)
    if plan.scheme.by != "site" and 1 < len(labels_of) < len(patients_of) and max(map(len, labels_of.values())) == 1:
        yield (
            f"Each of the {len(labels_of)} sites holds one class only, so stain or scanner may stand in for the label. "
            "Compare with a run that has split.by=site."
        )
    if lost := sum(row["status"] != "ok" for row in slides):
        yield f"{count(lost, 'slide')} ended empty or failed, and had no part in the figures."
    yield from plan.warnings
