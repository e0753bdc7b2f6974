"""Whether a cohort's sites are hospitals, so that holding one out means what it says."""

from collections.abc import Sequence

from cdnet.cohort.hospitals import ADD_THE_TABLE, similar_names
from cdnet.cohort.splits import Case, Scheme
from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.planning.sheets import caution
from cdnet.wording import count, examples


def refuse_split_by_project_codes(cases: Sequence[Case]) -> None:
    """Holding out such a code leaves its hospital in training with only the other class, which lowers the score."""
    coded = [case for case in cases if case.has_site_code]
    codes = {case.site for case in coded}
    labels = {case.label for case in coded}
    each_has_one_class = len({(case.site, case.label) for case in coded}) == len(codes)
    if len(labels) > 1 and each_has_one_class:
        raise Refusal(
            f"split.by=site would hold out TCGA site codes, and each of the {len(codes)} holds one class. "
            f"A hospital has another code in each TCGA project, so it would still be trained on. {ADD_THE_TABLE}"
        )


def tell_of_sites(run: Run, cases: Sequence[Case], scheme: Scheme) -> None:
    codes = {str(case.site) for case in cases if case.has_site_code}
    if codes:
        text = f"No hospital is known for {count(len(codes), 'TCGA site code')} ({examples(sorted(codes), 5)})"
        if scheme.by == "site":
            caution(run, f"{text}, so a test slide's hospital may be trained on under another code. {ADD_THE_TABLE}")
        else:
            run.note(f"{text}, so those slides get no site-held-out score. {ADD_THE_TABLE}")

    names = {case.site for case in cases if case.site} - codes
    if pairs := [f"{one!r} and {other!r}" for one, other in similar_names(names)]:
        caution(
            run,
            f"These sites have similar names, and are held out separately: {examples(pairs, 50)}. "
            "Where two are one hospital, give them one name in the sheet.",
        )
