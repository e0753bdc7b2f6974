"""Renders the HTML report: one file, with no scripts and nothing to fetch."""

from collections import Counter

from cdnet.report.figures import compared_methods, figures_of
from cdnet.report.findings import Extras, Findings, Rows
from cdnet.report.html import render_template
from cdnet.statistics.estimate import TITLES

_MAX_ROWS = 500


def render(findings: Findings, extras: Extras) -> str:
    tested = findings.worst_first
    patients = {(row["split"], row["stratum"], row["patient_id"]) for row in findings.predictions}
    return render_template(
        "report.html",
        **vars(findings),
        **vars(extras),
        task=findings.view.task,
        titles=TITLES,
        figures=figures_of(findings),
        comparisons=list(compared_methods(findings)),
        max_rows=_MAX_ROWS,
        tested=tested,
        confusion=Counter((row["label"], row["predicted"]) for row in tested),
        slide_counts=Counter((row["split"], row["stratum"]) for row in findings.predictions),
        patient_counts=Counter((split, stratum) for split, stratum, _ in patients),
        scales=Counter(row["mpp_source"] for row in findings.slides if row["mpp_source"]),
        problems=[row for row in findings.slides if row["status"] != "ok" or row["n_damaged"] or row["note"]],
        quality=_by_blur(findings.slides),
    )


def _by_blur(slides: Rows) -> Rows:
    """Returns the slides that were embedded, the most blurred first. Version 1 of the table says nothing of focus."""
    embedded = [row for row in slides if row.get("n_patches")]
    return sorted(embedded, key=lambda row: (not row["blurred"], -(row["blurred_share"] or 0), row["slide_id"]))
