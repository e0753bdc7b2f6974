"""The base class of every section of the settings."""

from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator

from cdnet.config.written import read_list

Names = Annotated[tuple[str, ...], BeforeValidator(read_list)]
"""A setting that is a list of texts."""


class Section(BaseModel):
    """A section is immutable, refuses unknown keys, and takes each field's description from the docstring below it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _choices_ignore_case(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        is_choice = any(get_origin(option) is Literal for option in (kind, *get_args(kind)))
        return value.lower() if is_choice and isinstance(value, str) else value
