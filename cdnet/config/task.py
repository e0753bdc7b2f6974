"""Settings for what is predicted."""

from typing import Literal, Self

from pydantic import Field, model_validator

from cdnet.config.section import Names, Section

Kind = Literal["classification", "ordinal", "regression", "survival"]


class TaskSettings(Section):
    kind: Kind = "classification"
    """What the labels are: classification, ordinal (ordered grades), regression (numbers) or survival."""
    order: Names = ()
    """An ordinal target's grades, lowest first, as in [low, mid, high]. Numbers and Roman numerals need none."""
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """With two classes, fix the decision threshold on the validation slides so that it gives this sensitivity."""
    specificity: float | None = Field(None, gt=0, lt=1)
    """Likewise, for this specificity."""

    @model_validator(mode="after")
    def _fits_the_kind(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError("one threshold cannot fix both sensitivity and specificity, so set only one")
        if (self.sensitivity or self.specificity) and self.kind != "classification":
            raise ValueError(f"a sensitivity or specificity needs kind=classification, not {self.kind}")
        if self.order and self.kind != "ordinal":
            raise ValueError(f"order is for kind=ordinal, not {self.kind}")
        return self
