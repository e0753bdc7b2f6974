"""How a layer is presented beside the slide."""

from dataclasses import dataclass
from typing import Self

from cdnet.report.scales import Scale
from cdnet.viewer.layers import Colour

_GRADIENT_STEPS = 21


@dataclass(frozen=True)
class Legend:
    title: str
    background: str
    """The layer's colour or colours, in CSS."""
    ends: tuple[str, ...] = ()
    """The labels at the ends of a colour bar. A layer of one colour has none."""
    opacity: float = 1

    @classmethod
    def of_colour(cls, title: str, colour: Colour, opacity: float = 1) -> Self:
        return cls(title, f"rgb{colour}", opacity=opacity)

    @classmethod
    def of_scale(cls, scale: Scale) -> Self:
        bar = scale.bar(_GRADIENT_STEPS).tolist()
        colours = [f"rgb({red} {green} {blue} / {alpha / 255:.2f})" for red, green, blue, alpha in bar]
        return cls(scale.title, f"linear-gradient(to right, {', '.join(colours)})", scale.ends)
