"""Settings for the cohort and its split."""

import re
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from cdnet.config.section import Names, Section
from cdnet.config.selection import Filter, parse_filter, parse_merge
from cdnet.config.written import read_list


class CohortSettings(Section):
    label_column: str | tuple[str, ...] = "label"
    """The sheet's column that holds the label, or a list of columns for several targets, as in [TP53, KRAS]."""
    time_column: str | None = None
    """For survival: the column with the time to the event, or to the last follow-up."""
    event_column: str | None = None
    """For survival: the column that says whether the event happened (1) or the patient was censored (0)."""
    event_values: Names = ()
    """The values of event_column that mean the event, as in [2]. Default: 1, yes, TRUE, dead and similar."""
    covariates: Names = ()
    """Columns that the model uses beside the slides, as in [age, stage]. They are also scored alone."""
    subgroups: Names = ()
    """Columns by whose values the test results are broken down, as in [sex, stage]."""
    missing_labels: str | None = None
    """The labels that mean missing, separated by commas. Default: NA, unknown, [Not Available] and similar."""
    merge_labels: Names = ()
    """New names for labels, as in [MSS=stable, MSI-L=stable]. Labels with the same new name are one class."""
    drop_labels: Names = ()
    """The classes to leave out, as in [equivocal, mixed]. They are named as they are after merge_labels."""
    filters: Names = ()
    """Conditions that a slide must all meet to be used, as in [project=LUAD|LUSC, age>=50, stage!=IV]."""
    patient_column: str | None = None
    """The sheet's column that identifies the patient. Default: the coarsest of patient_id, case_id, MRN and similar."""
    patient_pattern: str | None = None
    """A regular expression that finds the patient in a slide's name: its first group, or else the whole match."""
    site_column: str | None = None
    """The sheet's column that names the site, if its name is not a standard one."""
    split_column: str | None = None
    """The sheet's column that says train, val or test, if its name is not a standard one."""
    keep_frozen: bool = False
    """Give a patient's label to their frozen sections too. Normal-tissue slides never get it."""
    regions: str | None = None
    """A folder of SLIDE_ID.geojson (QuPath) or SLIDE_ID.xml (ASAP). A slide is tiled only inside its regions."""
    masks: str | None = None
    """A folder of such files, as `cdnet outlines` writes them. A slide's file replaces its tissue detection."""
    edits: bool = True
    """Use the edits that `cdnet view` saved in the store: added and removed tissue, and excluded slides."""
    max_failed_fraction: float = Field(0.1, ge=0, le=1)
    """The run fails if more than this fraction of the slides fail. One failure is always allowed, unless this is 0."""

    @property
    def targets(self) -> tuple[str, ...]:
        """The columns to predict. A survival target is named after its time column."""
        if self.time_column:
            return (self.time_column,)
        return (self.label_column,) if isinstance(self.label_column, str) else self.label_column

    @property
    def target(self) -> str:
        """The column to predict, where there is only one."""
        [target] = self.targets
        return target

    @property
    def clinical_columns(self) -> dict[str, str]:
        """The other columns to read, each with the name of a setting that lists it."""
        columns = {condition.column: "filters" for condition in self.conditions}
        return columns | dict.fromkeys(self.subgroups, "subgroups") | dict.fromkeys(self.covariates, "covariates")

    @property
    def conditions(self) -> list[Filter]:
        return list(map(parse_filter, self.filters))

    @field_validator("filters", "merge_labels")
    @classmethod
    def _can_be_parsed(cls, entries: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        parse = parse_filter if info.field_name == "filters" else parse_merge
        for entry in entries:
            parse(entry)
        return entries

    @field_validator("label_column", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            value = read_list(value)
        if isinstance(value, list | tuple) and len(value) < 2:
            return next(iter(value), None)
        return value

    @field_validator("patient_pattern")
    @classmethod
    def _is_a_regular_expression(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        return pattern


DEFAULT_TARGET = CohortSettings().target


class SplitSettings(Section):
    by: Literal["patient", "site", "sheet"] | None = None
    """How to split. Default: sheet if the sheet has a split column and outer_folds is not set, otherwise patient."""
    test_fraction: float = Field(0.2, gt=0, lt=1)
    """The fraction of each class's patients that is held out as the test set."""
    outer_folds: int | None = Field(None, ge=2, le=100)
    """Cross-validate with this many folds, so that every patient is tested once, instead of holding out one set."""
    seed: int = Field(0, ge=0)
    """The seed for assigning patients to splits."""
    allow_pretraining_overlap: bool = False
    """Accept a given encoder that was pre-trained on held-out patients. The report then says so."""
    allow_patient_overlap: bool = False
    """Accept a sheet that puts a patient in several splits, to reproduce published figures. They will be optimistic."""

    @model_validator(mode="after")
    def _sheet_has_no_folds(self) -> Self:
        if self.by == "sheet" and self.outer_folds:
            raise ValueError("by=sheet names one test set, so it cannot be combined with outer_folds")
        return self
