"""A project's split: sides are read from its record, and only new patients are dealt."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

from cdnet.cohort.given import GivenSplit, given_split
from cdnet.cohort.sheet import Row, fold
from cdnet.cohort.splits import Case, Scheme, assign, check_split, group_of
from cdnet.config.cohort import SplitSettings
from cdnet.errors import Refusal
from cdnet.events import count, some
from cdnet.stages.run import Run, Slide
from cdnet.stages.sheets import caution
from cdnet.store.project import Journal
from cdnet.store.records import Record

_HOW = {"patient": "patient", "site": "site", "slide": "content"}


class Sides(Record):
    """Sides newly given, by `patient/NAME`, `site/NAME` and `slide/CONTENT`.

    Slides are entered by content, so that renaming a slide or its patient does not move it.
    """

    FORMAT = "split"
    scheme: Scheme
    sides: dict[str, str]


def case_of(slide_id: str, row: Row) -> Case | None:
    return Case(slide_id, row.patient or slide_id, row.label, row.site) if row.label else None


def sheet_split(run: Run, rows: Mapping[str, Row]) -> GivenSplit | None:
    """The sheet's split, if that is the one to use."""
    settings = run.settings.split
    if _scheme(settings, any(row.split for row in rows.values() if row.label)).by != "sheet":
        return None
    given = given_split(rows)
    if not settings.allow_patient_overlap:
        given.refuse_crossing()
    elif given.crossing:
        caution(run, f"{given.describe_crossing()} That was asked for, and makes the figures too good.", first=True)
    return given


def split_cohort(
    run: Run, given: GivenSplit | None, project: str | None, check: Callable[[], None], record: bool
) -> None:
    """Gives each labelled slide of the plan its side. Nothing is recorded unless `check` passes."""
    plan = run.plan
    cases = {slide.slide_id: slide.case for slide in plan.slides if slide.case}
    asked, crossing = (given.sides, given.crossing) if given else ({}, {})
    plan.scheme = scheme = replace(_scheme(plan.settings.split, bool(given)), patients_cross=bool(crossing))
    # The slides of a patient who may cross are dealt and recorded one by one.
    labelled = [
        (slide, replace(case, patient=case.slide_id) if case.patient in crossing else case)
        for slide in plan.slides
        if (case := slide.case)
    ]
    plan.project = project = project or _default_project(scheme, all(slide.patient for slide, _ in labelled))

    journal, known = Journal(run.store.objects, project, "split"), dict[str, str]()
    while True:
        for entry in (Sides.parse(*found) for found in journal.unread()):
            if entry.scheme != scheme:
                raise Refusal(
                    f"Project {project} is split {entry.scheme}, and this run asks for a split {scheme}. "
                    "Another split is another project: name one with --project."
                )
            known |= entry.sides
        sides = assign([case for _, case in labelled], scheme, _decided(labelled, scheme, known, asked, project))
        for slide, _ in labelled:
            name = slide.slide_id
            slide.case = replace(cases[name], side=sides[name], validates=asked.get(name) == "val")
            slide.pretrains = slide.case.side != "test"
        if plan.goal != "pretrain":
            check_split([slide.case for slide in plan.slides if slide.case], scheme, scheme.by != "sheet")
        check()
        new = {name: sides[c.slide_id] for s, c in labelled for name in _names(s, c, scheme) if name not in known}
        if not (record and new) or journal.append(Sides(scheme=scheme, sides=new)):
            break

    patients = len({case.patient for case in cases.values()})
    held = sum(side == "test" for side in sides.values())
    classes = [f"{n:,} {label}" for label, n in sorted(Counter(case.label for _, case in labelled).items())]
    run.note(
        f"{count(len(labelled), 'labelled slide')} ({some(classes)}) of {count(patients, 'patient')}, "
        f"split {scheme}"
        f"{f' ({held:,} test slides)' if held else ''}; project {project}."
    )


def spare_held_out(run: Run, project: str | None) -> None:
    """With no sheet, every slide pre-trains but those that the project has set aside for testing."""
    run.plan.project = project
    sheets = product((False, True), repeat=2)
    defaults = {_default_project(_scheme(run.settings.split, has_column), named) for has_column, named in sheets}
    defaults.add(_default_project(Scheme("sheet", None, None, None, patients_cross=True), True))
    journals = [Journal(run.store.objects, name, "split") for name in ([project] if project else defaults)]
    entries = [Sides.parse(*found) for journal in journals for found in journal.unread()]
    held = {name for entry in entries for name, side in entry.sides.items() if side == "test"}
    for slide in run.plan.slides:
        slide.pretrains = held.isdisjoint((f"slide/{slide.content}", f"patient/{fold(slide.patient or '')}"))
    if spared := [slide.slide_id for slide in run.plan.slides if not slide.pretrains]:
        run.note(f"{count(len(spared), 'slide')} of the project's test set stay out of pre-training: {some(spared)}")


def _scheme(settings: SplitSettings, has_column: bool) -> Scheme:
    by = settings.by or ("sheet" if has_column and not settings.outer_folds else "patient")
    if by == "sheet":
        return Scheme(by, None, None, None)
    return Scheme(by, None if settings.outer_folds else settings.test_fraction, settings.outer_folds, settings.seed)


def _default_project(scheme: Scheme, has_patients: bool) -> str:
    """Each way of splitting has a project of its own until the user names one."""
    if scheme.by == "sheet":
        return "by-sheet-patients-cross" if scheme.patients_cross else "by-sheet"
    by = "slide" if scheme.by == "patient" and not has_patients else scheme.by
    how = f"{scheme.outer_folds}-folds" if scheme.outer_folds else f"test-{scheme.test_fraction}"
    return f"by-{by}-{how}-seed-{scheme.seed}"


def _names(slide: Slide, case: Case, scheme: Scheme) -> list[str]:
    site = [f"site/{group_of(case, 'site')}"] if scheme.by == "site" else []
    return [f"patient/{fold(case.patient)}", f"slide/{slide.content}", *site]


def _decided(
    labelled: Sequence[tuple[Slide, Case]],
    scheme: Scheme,
    known: Mapping[str, str],
    asked: Mapping[str, str],
    project: str,
) -> dict[str, str]:
    """The groups whose side the record or the sheet has settled."""
    decided: dict[str, tuple[str, str]] = {}
    for slide, case in labelled:
        claims = [
            (known[name], f"project {project} has slide {case.slide_id} (by its {_HOW[name.partition('/')[0]]})")
            for name in _names(slide, case, scheme)
            if name in known
        ]
        if asked:
            claims.append((asked[case.slide_id].replace("val", "train"), f"the sheet puts slide {case.slide_id}"))
        for side, who in claims:
            first_side, first = decided.setdefault(group_of(case, scheme.by), (side, who))
            if side != first_side:
                raise Refusal(
                    f"Patient {case.patient} would change sides: {first} in {first_side}, but {who} in {side}. "
                    "A project keeps its split, so correct the sheet or start another with --project."
                )
    return {group: side for group, (side, _) in decided.items()}
