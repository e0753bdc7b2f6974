"""The predict step: a stored model's verdict on new slides, and whether to trust it."""

import importlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.cohort.matching import short_name
from cdnet.cohort.sheet import fold
from cdnet.cohort.tcga import barcode
from cdnet.errors import Refusal
from cdnet.events import some
from cdnet.mil.calibration import reported_class
from cdnet.mil.reference import Reference
from cdnet.mil.trust import FLAGS, Checks, Trust
from cdnet.report.sheets import write_csv
from cdnet.stages import ledger, model, scoring, tile
from cdnet.stages.evaluate import features_of
from cdnet.stages.feature_set import Features
from cdnet.stages.maps import slide_rows
from cdnet.stages.run import Receipt, Run, Slide, tally
from cdnet.store import tables
from cdnet.store.keys import digest, file_digest
from cdnet.store.uris import join, local_paths

VERSION = 3
FILES = {
    "predictions": scoring.PREDICTIONS,
    "predictions_csv": "predictions.csv",
    "patient_predictions": scoring.PATIENTS,
    "patient_predictions_csv": "patients.csv",
}
_TRUST = pa.schema(
    {
        "flagged": pa.bool_(),
        "reason": pa.string(),
        **dict.fromkeys(FLAGS, pa.bool_()),
        "n_tiles": pa.int64(),
        "distance": pa.float64(),
        "disagreement": pa.float64(),
    }
)


def load_torch_meanwhile(run: Run) -> None:
    """Importing it is the longest part of one slide's prediction, and this process is idle while workers tile."""
    if tile.pending(run, run.plan.slides):
        threading.Thread(target=importlib.import_module, args=("torch",)).start()


def predict(run: Run) -> None:
    assert run.plan.model
    uri, features = run.plan.model, features_of(run)
    card = model.ModelCard.at(uri)
    if run.plan.features:
        card.check_features(features.maker, features.tiling, run.warn)
    slides = [slide for slide in run.plan.slides if slide.slide_id in features.bags]
    learnt_from = card.learnt_from.named_by(run.plan)
    splits = ["train" if learnt_from.knows(s) else "test" if s.case else "new" for s in slides]
    if seen := [slide.slide_id for slide, split in zip(slides, splits, strict=True) if split == "train"]:
        run.warn(
            "The model learnt from these slides, or from patients with the same ids, so they are left out of the "
            f"metrics (if those are other people, give the ids a prefix): {some(seen)}"
        )
    unscored = _unscored(run, features)
    classifier, reference = local_paths([join(uri, model.CLASSIFIER), join(uri, model.REFERENCE)])

    def write(folder: Path) -> dict[str, Any]:
        known = Reference.load(reference) if reference.is_file() else None
        checks = Checks.of(known, card.rows_per_tile(uri), run.settings.predict)
        table = _score(run, features, slides, splits, card, classifier, checks)
        _write(folder, table, unscored, card.classes)
        metrics = scoring.metrics(table, card.classes, reported_class(card.classes, card.mil))
        return {"metrics": metrics, "omissions": checks.omissions(card.members)}

    inputs = [(s.slide_id, features.bags[s.slide_id].content, s.patient, s.case) for s in slides]
    parts = [file_digest(file) for file in (classifier, reference) if file.is_file()]
    limits = run.settings.predict.model_dump(include={"min_tiles", "false_alarms", "max_disagreement"})
    output, computed = run.store.ensure(
        "predict", digest(VERSION, inputs, splits, unscored, card, parts, limits), write
    )

    rows = tables.read_table(output.path(scoring.PREDICTIONS)).to_pylist()
    flagged = {row["slide_id"]: row["reason"] for row in rows if row["flagged"]}
    for omission in output.facts["omissions"]:
        run.warn(omission)
    ledger.list_problems(run, flagged, "is flagged", "predictions")
    results: dict[str, Any] = {name: output.uri(file) for name, file in FILES.items()}
    results |= {"model": uri, "flagged": flagged | {row["slide_id"]: row["reason"] for row in unscored}}
    results["unchecked"] = output.facts["omissions"]
    if output.facts["metrics"]:
        results["metrics"] = output.facts["metrics"]
    run.record("predict", Receipt(work=tally(int(computed), int(not computed)), results=results))


def _unscored(run: Run, features: Features) -> list[dict[str, Any]]:
    """A row for each slide that ended empty or failed."""
    lost = [row for row in slide_rows(features).values() if row["status"] != "ok"]
    lost += [{"slide_id": name, "status": "empty", "reason": "its features have no tiles."} for name in features.empty]
    planned = {slide.slide_id: slide.patient for slide in run.plan.slides}
    # A plan for stored features lists only the slides that have some.
    absent = {fold(short_name(name)): patient for name, patient in run.plan.absent_patients.items()}

    def patient_of(slide_id: str) -> str | None:
        code, named = barcode(slide_id), planned.get(slide_id) or absent.get(fold(slide_id))
        return absent.get(fold(code.slide), code.patient) if code and not named else named

    return [
        {
            "slide_id": row["slide_id"],
            "patient_id": patient_of(row["slide_id"]),
            "flagged": True,
            "reason": f"not scored: {row['reason']}",
            "little_tissue": row["status"] == "empty" or None,
            "n_tiles": 0,
        }
        for row in lost
    ]


def _score(
    run: Run,
    features: Features,
    slides: Sequence[Slide],
    splits: Sequence[str],
    card: model.ModelCard,
    classifier: Path,
    checks: Checks,
) -> pa.Table:
    probabilities, spreads, trusts = np.zeros((len(slides), len(card.classes))), np.zeros(len(slides)), list[Trust]()
    if slides:
        from cdnet.mil.ensemble import Ensemble

        ensemble, bags = Ensemble.load(classifier), scoring.open_bags(run, features, slides)
        if bags.width != (width := ensemble.network.width):
            raise Refusal(f"The model takes {width} features for each tile, and these have {bags.width}.")
        for at in range(len(slides)):
            logits, spreads[at] = ensemble.score(bag := bags[at])
            probabilities[at] = card.calibration.probabilities(logits.mean(0, keepdims=True))
            trusts.append(checks.apply(bag, card.calibration.probabilities(logits), probabilities[at].argmax()))
            run.progress("predict", at + 1, len(slides))
    table = scoring.slide_table(slides, splits, card.classes, probabilities, spreads)
    return _beside(table, [vars(trust) | trust.flags | _verdict(trust.reasons) for trust in trusts], _TRUST)


def _write(folder: Path, table: pa.Table, unscored: Sequence[dict[str, Any]], classes: Sequence[str]) -> None:
    """The Parquet files hold what was scored. The sheets, which people read, also list what was not."""
    everything = pa.concat_tables([table, pa.Table.from_pylist(unscored, table.schema)]).sort_by("slide_id")
    reasons: dict[str, list[str]] = {}
    for row in everything.to_pylist():
        if row["flagged"]:
            reasons.setdefault(row["patient_id"] or row["slide_id"], []).append(f"{row['slide_id']}: {row['reason']}")
    patients = scoring.patient_table(table, classes)
    names = patients["patient_id"].to_pylist()
    patients = _beside(patients, [_verdict(reasons.get(name, [])) for name in names], pa.schema([*_TRUST][:2]))
    lost = [{"patient_id": name, "n_slides": 0, **_verdict(reasons[name])} for name in reasons.keys() - names]
    everyone = pa.concat_tables([patients, pa.Table.from_pylist(lost, patients.schema)]).sort_by("patient_id")

    pq.write_table(table, folder / FILES["predictions"])
    pq.write_table(patients, folder / FILES["patient_predictions"])
    write_csv(everything, folder / FILES["predictions_csv"])
    write_csv(everyone, folder / FILES["patient_predictions_csv"])


def _verdict(reasons: Sequence[str]) -> dict[str, Any]:
    return {"flagged": bool(reasons), "reason": "; ".join(reasons) or None}


def _beside(table: pa.Table, rows: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    for field, column in zip(schema, pa.Table.from_pylist(rows, schema).columns, strict=True):
        table = table.append_column(field, column)
    return table
