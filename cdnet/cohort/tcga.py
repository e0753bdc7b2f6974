"""What a TCGA barcode says about a slide."""

import re
from typing import NamedTuple

_NAME = re.compile(r"((TCGA-(\w{2})-\w{4})-[^.]+)(\..*)?", re.IGNORECASE)
_STUDY = re.compile(
    "(?<![A-Z])(ACC|BLCA|BRCA|CESC|CHOL|COAD|DLBC|ESCA|GBM|HNSC|KICH|KIRC|KIRP|LAML|LGG|LIHC|LUAD|LUSC|MESO|OV|PAAD|"
    "PCPG|PRAD|READ|SARC|SKCM|STAD|TGCT|THCA|THYM|UCEC|UCS|UVM)(?![A-Z])"
)


class Barcode(NamedTuple):
    slide: str
    patient: str
    site: str

    @property
    def is_normal(self) -> bool:
        """Sample types 01 to 09 are tumours, 10 to 19 normal tissue and 20 to 29 controls."""
        return self.slide.removeprefix(self.patient).startswith(("-1", "-2"))

    @property
    def is_frozen(self) -> bool:
        """Top, middle and bottom sections are cut from the frozen sample; DX slides from the paraffin block."""
        return bool(re.search("-[TMB]S", self.slide.removeprefix(self.patient)))


def barcode(slide_id: str) -> Barcode | None:
    """Parses the text before the first dot, of any length: a patient may have both DX1 and DX10."""
    found = _NAME.fullmatch(slide_id.upper())
    return Barcode(*found.group(1, 2, 3)) if found else None


def site_of_patient(name: str) -> str | None:
    """Returns `05` for `TCGA-05-4244`."""
    code = barcode(f"{name}-01")
    return code.site if code else None


def as_site_code(text: str) -> str:
    """Restores the leading zero that a spreadsheet drops from a code such as 05."""
    return text.upper().zfill(2)


def is_site_code(site: str | None, slide_id: str, patient: str | None) -> bool:
    """Returns whether a slide's site is only the code in its barcode, and so names no hospital."""
    if not site or len(site) > 2:
        return False
    code = barcode(slide_id)
    return as_site_code(site) == (code.site if code else site_of_patient(patient or slide_id))


def study_in_name(name: str) -> str | None:
    """Returns `LUAD` for a file called `gdc_manifest-TCGA-LUAD.txt`."""
    studies = set(_STUDY.findall(name.upper()))
    return studies.pop() if len(studies) == 1 else None
