import shutil

import pytest

from cdnet.operations.demo import draw_cohort


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """12 slides of 10 patients. Tests that change it use `own`."""
    folder = tmp_path_factory.mktemp("drawn")
    draw_cohort(folder, patients=10)
    return folder


@pytest.fixture
def own(drawn, tmp_path):
    return shutil.copytree(drawn, tmp_path / "cohort")
