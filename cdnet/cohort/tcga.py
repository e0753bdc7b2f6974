"""What a TCGA barcode says about a slide."""

import re
from typing import NamedTuple

_NAME = re.compile(r"((TCGA-(\w{2})-\w{4})-[^.]+)(\..*)?", re.IGNORECASE)


class Barcode(NamedTuple):
    slide: str
    patient: str
    site: str


def barcode(slide_id: str) -> Barcode | None:
    """The barcode is the text before the first dot, of any length: a patient may have both DX1 and DX10."""
    found = _NAME.fullmatch(slide_id.upper())
    return Barcode(*found.group(1, 2, 3)) if found else None
