import shutil

import pytest
from playwright.sync_api import sync_playwright

from cdnet.operations.demo import draw_cohort
from tests.viewer.browsing import CHROMIUM_OPTIONS


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """12 slides of 10 patients. Tests that change it use `own`."""
    folder = tmp_path_factory.mktemp("drawn")
    draw_cohort(folder, patients=10)
    return folder


@pytest.fixture
def own(drawn, tmp_path):
    return shutil.copytree(drawn, tmp_path / "cohort")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_OPTIONS)
