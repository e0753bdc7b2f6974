"""Fills in the templates of the HTML pages. They escape all text."""

import base64
from functools import cache
from typing import TYPE_CHECKING, Any

from cdnet.statistics.estimate import Estimate
from cdnet.wording import count

if TYPE_CHECKING:
    import jinja2


def render_template(name: str, /, **values: Any) -> str:
    return templates_of("cdnet.report").get_template(name).render(**values)


@cache
def templates_of(package: str) -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        base64=lambda data: base64.b64encode(data).decode(),
        counted=count,
        decimals=lambda estimate: Estimate(**estimate).decimals,
        number="{:,}".format,
    )
    return environment
