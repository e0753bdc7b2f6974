"""How each kind of task is shown to people: in the report, the model card and the heat maps.

A kind also has a part of the report's page, in `templates/results`.
"""

from cdnet.config.cohort import DEFAULT_TARGET
from cdnet.config.task import Kind
from cdnet.report.views.base import View
from cdnet.report.views.classification import ClassificationView
from cdnet.report.views.ordinal import OrdinalView
from cdnet.report.views.regression import RegressionView
from cdnet.report.views.survival import SurvivalView
from cdnet.tasks.base import Task
from cdnet.tasks.predictions import Calibration

_VIEWS: dict[Kind, type[View]] = {
    "classification": ClassificationView,
    "ordinal": OrdinalView,
    "regression": RegressionView,
    "survival": SurvivalView,
}


def view_of(task: Task, calibration: Calibration, target: str | None) -> View:
    return _VIEWS[task.settings.kind](task, calibration, target or DEFAULT_TARGET)
