"""Checking that a cohort's sites are hospitals, so that holding out a site holds out a whole hospital."""

from collections.abc import Sequence

from cdnet.cohort.hospitals import ADD_THE_TABLE, similar_names
from cdnet.cohort.splits import Case, Scheme
from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.planning.sheets import caution
from cdnet.wording import count, examples

_PAIRS_SHOWN = 50
"""The user has to decide on each pair, and can find them nowhere else."""


def refuse_split_by_project_codes(cases: Sequence[Case]) -> None:
    """Refuses codes of one class each. Holding one out would train on only the other class from its hospital."""
    coded = [case for case in cases if case.has_site_code]
    codes = {case.site for case in coded}
    labels = {case.label for case in coded}
    each_has_one_class = len({(case.site, case.label) for case in coded}) == len(codes)
    if len(labels) > 1 and each_has_one_class:
        raise Refusal(
            f"split.by=site would hold out TCGA site codes, and each of the {len(codes)} holds one class. "
            f"A hospital has a different code in each TCGA project, so it would still be trained on. {ADD_THE_TABLE}"
        )


def warn_about_sites(run: Run, cases: Sequence[Case], scheme: Scheme) -> None:
    codes = {str(case.site) for case in cases if case.has_site_code}
    if codes:
        text = f"No hospital is known for {count(len(codes), 'TCGA site code')} ({examples(sorted(codes))})"
        if scheme.by == "site":
            caution(run, f"{text}, so a test slide's hospital may be trained on under another code. {ADD_THE_TABLE}")
        else:
            run.note(f"{text}, so those slides get no site-held-out score. {ADD_THE_TABLE}")

    names = {case.site for case in cases if case.site} - codes
    pairs = [f"{one!r} and {other!r}" for one, other in similar_names(names)]
    if pairs:
        caution(
            run,
            f"These sites have similar names, and are held out separately: {examples(pairs, _PAIRS_SHOWN)}. "
            "Where two are one hospital, give them one name in the sheet.",
        )
