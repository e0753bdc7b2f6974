"""A project's split: sides are read from its record, and only new patients are dealt."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from cdnet.cohort.given import GivenSplit, given_split
from cdnet.cohort.sheet import Row
from cdnet.cohort.splits import Case, Scheme, assign, check_split, group_of
from cdnet.cohort.text import normalize_name
from cdnet.config.cohort import SplitSettings
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.planning.projects import Project, default_projects, home_among
from cdnet.planning.sheets import caution
from cdnet.planning.site_checks import refuse_split_by_project_codes, tell_of_sites
from cdnet.wording import count, examples

_HOW = {"patient": "patient", "site": "site", "slide": "content"}


class _Member(NamedTuple):
    slide: PlannedSlide
    case: Case
    dealt_as: Case
    """The slides of a patient who may cross are dealt and recorded one by one."""
    names: tuple[str, ...]
    """Those by which a project records its side: the patient's, the slide's, and any site's."""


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
    asked, crossing = (given.sides, given.crossing) if given else ({}, {})
    plan.scheme = scheme = replace(_scheme(plan.settings.split, bool(given)), patients_cross=bool(crossing))
    members = [_member(slide, slide.case, scheme, crossing) for slide in plan.slides if slide.case]
    while True:
        home, others = _projects(run, project, scheme, members)
        plan.project = home.name
        if scheme.by == "site" and not home.scheme:
            refuse_split_by_project_codes([member.case for member in members])
        # A patient has one side in all the default projects, in case the same people return with other slides.
        decided = _decided(members, scheme, [home] if given else [home, *others], asked)
        sides = assign([member.dealt_as for member in members], scheme, decided)
        for slide, case, *_ in members:
            name = case.slide_id
            slide.case = Case(name, case.patient, case.label, case.site, sides[name], asked.get(name) == "val")
            slide.pretrains = sides[name] != "test"
        if plan.goal != "pretrain":
            cases = [slide.case for slide in plan.slides if slide.case]
            check_split(cases, scheme, every_class_tested=not given, inherited=bool(decided) and not given)
        check()
        new = {name: sides[m.case.slide_id] for m in members for name in m.names if record and name not in home.sides}
        if not new or home.add(scheme, new):
            break

    patients = len({member.case.patient for member in members})
    held = sum(side == "test" for side in sides.values())
    classes = [f"{n:,} {label}" for label, n in sorted(Counter(member.case.label for member in members).items())]
    run.note(
        f"{count(len(members), 'labelled slide')} ({examples(classes)}) of {count(patients, 'patient')}, "
        f"split {scheme}{f' ({held:,} test slides)' if held else ''}; project {home.name}."
    )
    tell_of_sites(run, [member.case for member in members], scheme)
    if others and not home.scheme:
        _tell_of_new_cohort(run, others, [] if given else members)


def spare_held_out(run: Run, project: str | None) -> None:
    """With no sheet, every slide pre-trains but those that the project has set aside for testing."""
    run.plan.project, storage = project, run.store.storage
    if project:
        projects = [Project(storage, project)]
    else:
        schemes = {_scheme(run.settings.split, has_column) for has_column in (False, True)}
        schemes.add(Scheme("sheet", None, None, None, patients_cross=True))
        projects = [found for way in product(schemes, (False, True)) for found in default_projects(storage, *way)]
    held = {name for found in projects for name, side in found.sides.items() if side == "test"}
    for slide in run.plan.slides:
        slide.pretrains = held.isdisjoint(_names(slide, slide.patient or ""))
    if spared := [slide.slide_id for slide in run.plan.slides if not slide.pretrains]:
        run.note(
            f"{count(len(spared), 'slide')} of the project's test set stay out of pre-training: {examples(spared)}"
        )


def _scheme(settings: SplitSettings, has_column: bool) -> Scheme:
    by = settings.by or ("sheet" if has_column and not settings.outer_folds else "patient")
    if by == "sheet":
        return Scheme(by, None, None, None)
    return Scheme(by, None if settings.outer_folds else settings.test_fraction, settings.outer_folds, settings.seed)


def _member(slide: PlannedSlide, case: Case, scheme: Scheme, crossing: Mapping[str, object]) -> _Member:
    dealt_as = replace(case, patient=case.slide_id) if case.patient in crossing else case
    site = (f"site/{group_of(case, 'site')}",) if scheme.by == "site" else ()
    return _Member(slide, case, dealt_as, _names(slide, dealt_as.patient) + site)


def _names(slide: PlannedSlide, patient: str) -> tuple[str, str]:
    return f"patient/{normalize_name(patient)}", f"slide/{slide.content}"


def _projects(run: Run, name: str | None, scheme: Scheme, members: Sequence[_Member]) -> tuple[Project, list[Project]]:
    """The run's project and, if that is a default one, those of the store's other cohorts."""
    if name:
        projects = [home := Project(run.store.storage, name)]
    else:
        projects = default_projects(run.store.storage, scheme, all(member.slide.patient for member in members))
        slides_of = defaultdict[str, set[str]](set)
        for member in members:
            patient, slide = member.names[:2]
            slides_of[patient].add(slide)
        has_slides = any(member.slide.path for member in members) or (run.features and run.features.members)
        home = home_among(projects, slides_of, by_ids=not has_slides)
    if home.scheme not in (None, scheme):
        raise Refusal(
            f"Project {home.name} is split {home.scheme}, and this run asks for a split {scheme}. "
            "Another split is another project: name one with --project."
        )
    return home, [project for project in projects if project is not home and project.scheme == scheme]


def _decided(
    members: Sequence[_Member], scheme: Scheme, projects: Sequence[Project], asked: Mapping[str, str]
) -> dict[str, str]:
    """The groups whose side the records or the sheet have settled. The first project that has a name speaks for it."""
    if not (asked or any(project.sides for project in projects)):
        return {}
    decided: dict[str, tuple[str, str]] = {}
    for _, _, case, names in members:
        holders = {name: project for project in reversed(projects) for name in names if name in project.sides}
        claims = [
            (holder.sides[name], f"project {holder.name} has slide {case.slide_id} (by its {_HOW[name.split('/')[0]]})")
            for name, holder in holders.items()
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


def _tell_of_new_cohort(run: Run, others: Sequence[Project], members: Sequence[_Member]) -> None:
    run.note(
        "These slides are in none of the store's earlier cohorts, so they begin a project with its own model in use. "
        f"To add them to one instead, name it with --project: {examples([project.name for project in others])}"
    )
    if known := {m.case.patient for m in members if any(m.names[0] in project.sides for project in others)}:
        run.note(
            f"The ids of {count(len(known), 'patient')} are known from an earlier cohort, and keep their sides. "
            "If these are other people, name a new project with --project."
        )
