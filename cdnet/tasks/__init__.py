"""What a model predicts: a class, a grade, a number or survival.

A task decides how labels are stratified, the loss, the calibration, the prediction columns and the metrics.
Shapes are written as in `cdnet.mil`.
"""

from collections.abc import Iterable

from cdnet.cohort.splits import Case
from cdnet.config.settings import Settings
from cdnet.config.task import Kind
from cdnet.tasks.base import Task
from cdnet.tasks.classification import Classification
from cdnet.tasks.ordinal import Ordinal
from cdnet.tasks.regression import Regression
from cdnet.tasks.survival import Survival

TASKS: dict[Kind, type[Task]] = {
    "classification": Classification,
    "ordinal": Ordinal,
    "regression": Regression,
    "survival": Survival,
}


def task_for(cases: Iterable[Case], settings: Settings) -> Task:
    """Returns the task of predicting these labels. It refuses labels and settings that do not fit each other."""
    return TASKS[settings.task.kind].of(list(cases), settings.task, settings.mil)
