"""Writes the tables of `cdnet predict`, by slide and by patient."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.artifacts import scoring
from cdnet.artifacts.slide_table import Row, describe_blur
from cdnet.mil.trust import FLAGS, Trust
from cdnet.report.sheets import write_csv

FILES = {
    "predictions": scoring.PREDICTIONS,
    "predictions_csv": "predictions.csv",
    "patient_predictions": scoring.PATIENTS,
    "patient_predictions_csv": "patients.csv",
}
_FLAG_COLUMNS = {"flagged": pa.bool_(), "reason": pa.string()}
_CHECK_COLUMNS = {
    **_FLAG_COLUMNS,
    **dict.fromkeys(FLAGS, pa.bool_()),
    "n_tiles": pa.int64(),
    "distance": pa.float64(),
    "disagreement": pa.float64(),
    "n_patches": pa.int64(),
    "attended_distance": pa.float64(),
    "blurred": pa.bool_(),
    "blurred_share": pa.float64(),
}


def focus_check(slide: Row) -> Row:
    """Returns the outcome of the check on focus, from a row of the slide table. It is null if the row does not say."""
    is_blurred = slide.get("blurred")
    reasons = [f"mostly blurred: {describe_blur(slide)}"] if is_blurred else []
    return {"blurred": is_blurred, "blurred_share": slide.get("blurred_share"), "reasons": reasons}


def with_trust(table: pa.Table, trusts: Sequence[Trust], focus_checks: Sequence[Row]) -> pa.Table:
    """Appends the outcome of each slide's checks."""
    rows = [
        vars(trust) | trust.flags | focus | _flag(focus["reasons"] + trust.reasons)
        for trust, focus in zip(trusts, focus_checks, strict=True)
    ]
    return _with_columns(table, rows, _CHECK_COLUMNS)


def unscored_row(slide: Row, patient: str | None) -> Row:
    """Returns the row of a slide that was empty or failed. The row, wording included, is part of a cache key."""
    focus = focus_check(slide)
    return focus | {
        "slide_id": slide["slide_id"],
        "patient_id": patient,
        **_flag([f"not scored: {slide['reason']}"]),
        "little_tissue": True if slide["status"] == "empty" and not focus["blurred"] else None,
        "n_tiles": 0,
        "n_patches": 0,
    }


def write(
    folder: Path,
    table: pa.Table,
    patients: pa.Table,
    unscored: Sequence[Row],
    set_aside: Mapping[str, str],
    positive: str | None,
) -> None:
    """Writes Parquet files of what was scored, and CSV files that also list what was not.

    `set_aside` maps the slides that do not count towards their patient's row to the reason.
    """
    kinds = [{"set_aside": set_aside.get(name)} for name in table["slide_id"].to_pylist()]
    table = _with_columns(table, kinds, {"set_aside": pa.string()})
    lost = [row | {"set_aside": set_aside.get(row["slide_id"])} for row in unscored]
    everything = _with_rows(table, lost).sort_by("slide_id")

    counted = table.filter(table["set_aside"].is_null())
    names = patients["patient_id"].to_pylist()
    reasons = _reasons_by_patient(everything)
    for patient, slide_id in _outvoted(counted, patients, positive):
        reasons[patient].append(f"{slide_id}: predicted {positive}, although the patient as a whole is not")
    patients = _with_columns(patients, [_flag(reasons[name]) for name in names], _FLAG_COLUMNS)
    others = [
        {"patient_id": name, "n_slides": 0, **_flag(reasons[name] or ["not scored: no usable tumour slide"])}
        for name in reasons.keys() - names
    ]

    pq.write_table(table, folder / FILES["predictions"])
    pq.write_table(patients, folder / FILES["patient_predictions"])
    write_csv(everything, folder / FILES["predictions_csv"])
    write_csv(_with_rows(patients, others).sort_by("patient_id"), folder / FILES["patient_predictions_csv"])


def _reasons_by_patient(slides: pa.Table) -> dict[str, list[str]]:
    """Returns the reasons for which each patient's slides were flagged. A patient with none has an empty list."""
    reasons = defaultdict[str, list[str]](list)
    for row in slides.select(["slide_id", "patient_id", "reason", "set_aside"]).to_pylist():
        patient_reasons = reasons[row["patient_id"] or row["slide_id"]]
        if row["reason"] and not row["set_aside"]:
            patient_reasons.append(f"{row['slide_id']}: {row['reason']}")
    return reasons


def _outvoted(slides: pa.Table, patients: pa.Table, positive: str | None) -> Iterator[tuple[str, str]]:
    """Yields the patient and id of each slide that is predicted positive although its patient is not."""
    predicted = {(row["patient_id"], row["split"]): row["predicted"] for row in patients.to_pylist()}
    for row in slides.select(["slide_id", "patient_id", "split", "predicted"]).to_pylist():
        patient = row["patient_id"] or row["slide_id"]
        if positive and row["predicted"] == positive and predicted[patient, row["split"]] != positive:
            yield patient, row["slide_id"]


def _flag(reasons: Sequence[str]) -> Row:
    return {"flagged": bool(reasons), "reason": "; ".join(reasons) or None}


def _with_rows(table: pa.Table, rows: Sequence[Row]) -> pa.Table:
    return pa.concat_tables([table, pa.Table.from_pylist(rows, table.schema)])


def _with_columns(table: pa.Table, rows: Sequence[Row], types: Mapping[str, pa.DataType]) -> pa.Table:
    for name, kind in types.items():
        table = table.append_column(name, pa.array([row[name] for row in rows], kind))
    return table
