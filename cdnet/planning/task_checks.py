"""Checking that the labels and covariates fit the task, before any slide is read."""

from collections.abc import Sequence

from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.slide_bags import case_of_bag, covariates_of_bag, group_slides
from cdnet.config.evaluation import RECIPE
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.mil.covariates import covariates_of
from cdnet.planning.sheets import caution
from cdnet.tasks import task_for
from cdnet.wording import count, examples


def check_task(run: Run, labelled: Sequence[PlannedSlide]) -> None:
    """Refuses what the evaluation would refuse, and says how the labels and covariates are understood."""
    task = task_for((slide.case for slide in labelled if slide.case), run.settings)
    if task.settings.kind == "ordinal":
        run.note(f"The grades, from the lowest, are {examples(task.classes, 20)}.")
    if task.mil.bag == "patient":
        for group in group_slides(labelled, task):
            case_of_bag(group, task)
    for covariate in covariates_of(run.settings.cohort.covariates, [slide.clinical for slide in labelled]):
        kind = f"the categories {examples(covariate.categories, 10)}" if covariate.categories else "a number"
        run.note(f"The covariate {covariate.name} is read as {kind}.")
        if missing := sum(slide.clinical.get(covariate.name) is None for slide in labelled):
            text = f"{covariate.name} is missing for {count(missing, 'slide')}, where the training average is used."
            caution(run, f"The covariate {text}")


def check_recipe(run: Run) -> None:
    """Warns if another classifier is given DSMIL's whole recipe, as by a settings file that 0.3.0 printed."""
    variants = run.plan.study.variants if run.plan.study else []
    mismatched = [
        mil.classifier
        for mil in [variant.mil for variant in variants] or [run.settings.mil]
        if all(mil.has_default_of("dsmil", name) for name in RECIPE)
        and not all(mil.has_default_of(mil.classifier, name) for name in RECIPE)
    ]
    if mismatched:
        run.warn(
            "mil.epochs, mil.lr and mil.weight_decay are set to DSMIL's values, so they replace the defaults of "
            f"{examples(sorted(set(mismatched)))}. Unless you mean that, remove them from your settings."
        )


def check_threshold(run: Run) -> None:
    """Warns if the validation slides are too few to fix a threshold for the stated sensitivity or specificity."""
    settings = run.settings.task
    recall = settings.sensitivity or settings.specificity
    if not recall:
        return
    cases = [slide.case for slide in run.plan.slides if slide.case]
    positive = task_for(cases, run.settings).positive_class
    validation = [case for case in cases if case.validates] or [case for case in cases if case.side != "test"]
    found = sum((case.label == positive) == bool(settings.sensitivity) for case in validation)
    if found / (found + 1) < recall:
        name = "sensitivity" if settings.sensitivity else "specificity"
        text = f"A {name} of {recall:g} cannot be fixed on only {count(found, 'validation slide')} of that class."
        caution(run, f"{text} New slides can be expected to reach {found / (found + 1):.2f}.")


def check_covariates_given(run: Run, card: ModelCard) -> None:
    """Refuses a value that the model cannot read."""
    for slide in run.plan.slides:
        covariates_of_bag([slide], card.covariates)
        for covariate in card.covariates:
            covariate.check_unit(slide.clinical.get(covariate.name), slide.slide_id)
