"""`cdnet cohort`, without a process of its own."""

from cdnet.config.settings import load_settings
from cdnet.operations.cohort_check import check_cohort
from cdnet.planning.request import Request
from tests.support import write_sheet


def check(folder, sheets, *pairs, slides=()):
    if isinstance(sheets, dict):
        sheets = [write_sheet(folder / name, table) for name, table in sheets.items()]
    request = Request("run", str(folder / "store"), load_settings(pairs=pairs), slides, list(map(str, sheets)))
    events = []
    result = check_cohort(request, events.append)
    assert not (folder / "store").exists()
    return result | {"said": "\n".join(event.text for event in events)}


def column(result, name):
    return {row["slide_id"]: row[name] for row in result["cohort"]}
