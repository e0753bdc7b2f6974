"""Splitting a run's cohort. Patients whom the project knows keep their split, and only new ones are assigned."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from cdnet.cohort.given import GivenSplit, given_split
from cdnet.cohort.sheet import Row
from cdnet.cohort.splits import Case, Scheme, assign, group_of, lopsided_shares
from cdnet.cohort.text import normalize_name
from cdnet.config.cohort import SplitSettings
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.planning.projects import Project, choose_project, default_projects
from cdnet.planning.sheets import caution
from cdnet.planning.site_checks import refuse_split_by_project_codes, warn_about_sites
from cdnet.planning.targets import for_each_target
from cdnet.planning.task_checks import check_threshold
from cdnet.tasks import TASKS
from cdnet.wording import count, examples

_RECOGNISED_BY = {"patient": "patient", "site": "site", "slide": "content"}


class _LabelledSlide(NamedTuple):
    slide: PlannedSlide
    case: Case
    assigned_as: Case
    """The case, except that each slide of a patient who may be in several splits counts as a patient."""
    keys: tuple[str, ...]
    """The project's keys for the split: the patient's, the slide's and, in a split by site, the site's."""


def case_of(slide_id: str, row: Row) -> Case | None:
    return Case(slide_id, row.patient or slide_id, row.label, row.site) if row.label else None


def sheet_split(run: Run, rows: Mapping[str, Row]) -> GivenSplit | None:
    """Returns the sheet's split, if that is the one to use."""
    settings = run.settings.split
    has_column = any(row.split for row in rows.values() if row.label)
    if _scheme(settings, has_column).by != "sheet":
        return None
    given = given_split(rows)
    if not settings.allow_patient_overlap:
        given.refuse_crossing()
    elif given.crossing:
        text = f"{given.describe_crossing()} split.allow_patient_overlap permits it, but the results are optimistic."
        caution(run, text, first=True)
    return given


def split_cohort(
    run: Run, given: GivenSplit | None, project: str | None, check: Callable[[], None], record: bool
) -> None:
    """Assigns each labelled slide of the plan to a split. Nothing is recorded in the project unless `check` passes."""
    plan = run.plan
    from_sheet = given.splits if given else {}
    crossing = given.crossing if given else {}
    plan.scheme = scheme = replace(_scheme(plan.settings.split, bool(given)), patients_cross=bool(crossing))
    labelled = [_labelled(slide, slide.case, scheme, crossing) for slide in plan.slides if slide.case]
    stratified = _stratified(run, [entry.assigned_as for entry in labelled])

    while True:  # This repeats if another run adds to the project in the meantime.
        own, others = _find_projects(run, project, scheme, labelled)
        plan.project = own.name
        if scheme.by == "site" and not own.scheme:
            for_each_target(run, lambda alone: refuse_split_by_project_codes(_strata_of(alone)))
        # A patient keeps one split in all the default projects, in case the same people return with other slides.
        fixed = _fixed_groups(labelled, scheme, [own] if given else [own, *others], from_sheet)
        splits = assign(stratified, scheme, fixed)

        new: dict[str, str] = {}
        for slide, case, _, keys in labelled:
            split = splits[case.slide_id]
            validates = from_sheet.get(case.slide_id) == "val"
            slide.case = Case(case.slide_id, case.patient, case.label, case.site, split, validates)
            slide.pretrains = split != "test"
            if record:
                new |= {key: split for key in keys if key not in own.splits}
        if "evaluation" in plan.phases:
            for_each_target(run, partial(_check_split, is_drawn=not given, inherited=bool(fixed) and not given))
        check()
        if not new or own.add(scheme, new):
            break

    for_each_target(run, _tell_of_split)
    if others and not own.scheme:
        _note_new_project(run, others, [] if given else labelled)


def _stratified(run: Run, cases: Sequence[Case]) -> list[Case]:
    """Returns the cases with strata for labels. A slide with several targets comes once for each of its labels."""
    task = TASKS[run.settings.task.kind]
    if not run.plan.targets:
        return task.stratified(cases)
    stratified = []
    for number, target in enumerate(run.plan.targets):
        own = [case for case in cases if case.slide_id in target.labels]
        strata = task.strata([target.labels[case.slide_id] for case in own])
        stratified += [replace(case, label=f"{number}/{name}") for case, name in zip(own, strata, strict=True)]
    return stratified


def _cases(run: Run) -> list[Case]:
    return [slide.case for slide in run.plan.slides if slide.case]


def _strata_of(run: Run) -> list[Case]:
    return _stratified(run, _cases(run))


def _check_split(run: Run, is_drawn: bool, inherited: bool) -> None:
    assert run.plan.scheme
    TASKS[run.settings.task.kind].check_split(_cases(run), run.plan.scheme, is_drawn, inherited)


def _tell_of_split(run: Run) -> None:
    assert run.plan.scheme
    strata = _strata_of(run)
    run.note(f"{_summary(strata, run.plan.scheme)}; project {run.plan.project}.")
    warn_about_sites(run, _cases(run), run.plan.scheme)
    if "evaluation" in run.plan.phases:
        _warn_if_lopsided(run, strata, run.plan.scheme)
        check_threshold(run)


def _warn_if_lopsided(run: Run, strata: Sequence[Case], scheme: Scheme) -> None:
    """A split by site or by the sheet promises no shares, so it is not judged."""
    if scheme.by == "patient" and (lopsided := lopsided_shares(strata, scheme)):
        caution(
            run,
            f"The split is lopsided: {lopsided[0]}. A project keeps its split, even if that was made for other labels. "
            "To split the patients for these labels alone, name a new project with --project.",
        )


def exclude_test_slides(run: Run, project: str | None) -> None:
    """Marks the slides to pre-train on when there is no sheet: all but those in the project's test set."""
    run.plan.project = project
    storage = run.store.storage
    projects = []
    if project:
        projects.append(Project(storage, project))
    else:
        schemes = {_scheme(run.settings.split, has_column) for has_column in (False, True)}
        schemes.add(Scheme("sheet", None, None, None, patients_cross=True))
        for scheme, has_patients in product(schemes, (False, True)):
            projects += default_projects(storage, scheme, has_patients)

    held_out = {key for found in projects for key, split in found.splits.items() if split == "test"}
    for slide in run.plan.slides:
        slide.pretrains = held_out.isdisjoint(_keys(slide, slide.patient or ""))
    left_out = [slide.slide_id for slide in run.plan.slides if not slide.pretrains]
    if left_out:
        slides = count(len(left_out), "slide")
        run.note(f"{slides} of the project's test set stay out of pre-training: {examples(left_out)}")


def _scheme(settings: SplitSettings, has_column: bool) -> Scheme:
    by = settings.by or ("sheet" if has_column and not settings.outer_folds else "patient")
    if by == "sheet":
        return Scheme(by, None, None, None)
    return Scheme(by, None if settings.outer_folds else settings.test_fraction, settings.outer_folds, settings.seed)


def _labelled(slide: PlannedSlide, case: Case, scheme: Scheme, crossing: Collection[str]) -> _LabelledSlide:
    assigned_as = replace(case, patient=case.slide_id) if case.patient in crossing else case
    keys = _keys(slide, assigned_as.patient)
    if scheme.by == "site":
        keys += (f"site/{group_of(case, 'site')}",)
    return _LabelledSlide(slide, case, assigned_as, keys)


def _keys(slide: PlannedSlide, patient: str) -> tuple[str, ...]:
    return f"patient/{normalize_name(patient)}", f"slide/{slide.content}"


def _find_projects(
    run: Run, name: str | None, scheme: Scheme, labelled: Sequence[_LabelledSlide]
) -> tuple[Project, list[Project]]:
    """Returns the run's project and, if the user named none, the default projects of the store's other cohorts."""
    if name:
        own = Project(run.store.storage, name)
        projects = []
    else:
        projects = default_projects(run.store.storage, scheme, all(entry.slide.patient for entry in labelled))
        slides_of = defaultdict(set)
        for entry in labelled:
            patient_key, slide_key = entry.keys[:2]
            slides_of[patient_key].add(slide_key)
        has_slides = any(entry.slide.path for entry in labelled) or (run.features and run.features.members)
        own = choose_project(projects, slides_of, by_ids=not has_slides)
    if own.scheme not in (None, scheme):
        raise Refusal(
            f"Project {own.name} is split {own.scheme}, but this run would split {scheme}. "
            "A project's split cannot change, so name a new project with --project."
        )
    return own, [project for project in projects if project is not own and project.scheme == scheme]


def _fixed_groups(
    labelled: Sequence[_LabelledSlide], scheme: Scheme, projects: Sequence[Project], from_sheet: Mapping[str, str]
) -> dict[str, str]:
    """Returns the split of each patient or site that the projects or the sheet have already decided."""
    if not from_sheet and not any(project.splits for project in projects):
        return {}
    fixed: dict[str, str] = {}
    reasons: dict[str, str] = {}
    for entry in labelled:
        group = group_of(entry.assigned_as, scheme.by)
        for split, reason in _earlier_assignments(entry, projects, from_sheet):
            first_split = fixed.setdefault(group, split)
            first_reason = reasons.setdefault(group, reason)
            if split != first_split:
                raise Refusal(
                    f"Patient {entry.case.patient} would move to another split: {first_reason} in {first_split}, "
                    f"but {reason} in {split}. A project's split cannot change, so correct the sheet or name a new "
                    "project with --project."
                )
    return fixed


def _earlier_assignments(
    entry: _LabelledSlide, projects: Sequence[Project], from_sheet: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Yields each split that the slide is already in, with the reason. The first project that has a key decides it."""
    slide_id = entry.case.slide_id
    for key in entry.keys:
        for project in projects:
            if key in project.splits:
                recognised_by = _RECOGNISED_BY[key.partition("/")[0]]
                yield project.splits[key], f"project {project.name} has slide {slide_id} (by its {recognised_by})"
                break
    if from_sheet:
        yield from_sheet[slide_id].replace("val", "train"), f"the sheet puts slide {slide_id}"


def _summary(cases: Sequence[Case], scheme: Scheme) -> str:
    classes = [
        f"{number:,} with {label}" if label[0] in "-0123456789" else f"{number:,} {label}"
        for label, number in sorted(Counter(case.label for case in cases).items())
    ]
    patients = count(len({case.patient for case in cases}), "patient")
    text = f"{count(len(cases), 'labelled slide')} ({examples(classes)}) of {patients}, split {scheme}"
    tested = sum(case.side == "test" for case in cases)
    return f"{text} ({tested:,} test slides)" if tested else text


def _note_new_project(run: Run, others: Sequence[Project], labelled: Sequence[_LabelledSlide]) -> None:
    run.note(
        "None of these slides is in an existing project, so they start a new project, which has its own model in use. "
        f"To add them to an existing one, name it with --project: {examples([project.name for project in others])}"
    )
    known = {entry.case.patient for entry in labelled if any(entry.keys[0] in other.splits for other in others)}
    if known:
        run.note(
            f"The ids of {count(len(known), 'patient')} are known from an earlier cohort, and keep their split. "
            "If these are different people, name a new project with --project."
        )
