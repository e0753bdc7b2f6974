import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.faults.lab import Lab


class Undisturbed(NamedTuple):
    folder: Path
    """Where it ran. Its records name this place, so each test gets it back there."""
    saved: Path
    results: dict
    work: dict
    outcome: dict


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    lab = Lab(folder / "inputs", folder / "disk")
    lab.draw()
    work = lab.all_commands()
    saved = shutil.copytree(folder, tmp_path_factory.mktemp("saved") / "lab")
    return Undisturbed(folder, saved, lab.results, work, lab.outcome())


@pytest.fixture
def lab(undisturbed):
    """As the undisturbed commands left it."""
    shutil.rmtree(undisturbed.folder)
    shutil.copytree(undisturbed.saved, undisturbed.folder)
    lab = Lab(undisturbed.folder / "inputs", undisturbed.folder / "disk")
    lab.results = dict(undisturbed.results)
    return lab


@pytest.fixture
def new_lab(lab):
    """Before any command."""
    shutil.rmtree(lab.disk)
    lab.disk.mkdir()
    return Lab(lab.inputs, lab.disk)


@pytest.fixture
def mount(lab):
    """Mounts something on a folder until the test ends, or returns False if this user may not."""

    def mount(*options, on):
        if not shutil.which("mount") or subprocess.run(["mount", *options, on], capture_output=True).returncode:
            return False
        mounted.callback(subprocess.run, ["umount", "--lazy", on], check=True)
        return True

    with ExitStack() as mounted:
        yield mount


@pytest.fixture
def small_disk(mount):
    def small_disk(folder, size="64m"):
        folder.mkdir(exist_ok=True)
        if not mount("-t", "tmpfs", "-o", f"size={size}", "tmpfs", on=folder):
            pytest.skip("a small disk takes the right to mount a tmpfs")

    return small_disk
