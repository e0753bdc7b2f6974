import pytest

from cdnet.operations.demo import draw_cohort
from tests.servers import wait_for
from tests.slurm.cluster import jobs, slurm, two_nodes
from tests.slurm.lab import Lab


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("slurm")) as folder:
        yield folder


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    draw_cohort(folder, patients=10)
    return folder


@pytest.fixture
def lab(cluster, cohort, tmp_path):
    with Lab(cohort, tmp_path) as lab:
        yield lab
    slurm("scancel", "--user=root")
    wait_for(lambda: not jobs("pending,running,completing"), pause=0.2)
