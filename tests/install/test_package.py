"""What `pip install` gives a user who has no checkout."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.install.served import get_with_parts, serving

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOLDERS = ("cdnet", "components", "pipelines")
PROVIDERS = {
    "google.api_core": "google-api-core",
    "google.auth": "google-auth",
    "google.cloud": "google-cloud-storage",
    "kfp.kubernetes": "kfp-kubernetes",
    "kfp": "kfp",
    "cucim": "cucim-cu13",
    "cupy": "cupy-cuda13x",
    "triton": "triton",
}
"""Of modules that share a top-level name, or may not be installed."""
LOADED = {"openslide-bin", "tzdata", "nvidia-nvjpeg", "nvidia-nvjpeg2k-cu13", "nvidia-nvtiff-cu13"}
"""Libraries and data, which no import names."""


def call(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def imported():
    for file in (file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build writes into its source."""
    folder = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    call(sys.executable, "-c", f"import setuptools.build_meta as b; b.build_sdist({str(folder)!r})", cwd=source)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Built from the sdist, so it lacks whatever that lacks."""
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", sdist, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_declared_dependencies_are_the_imported_ones():
    installed, needed = packages_distributions(), set()
    for module in imported():
        if (top := module.partition(".")[0]) not in {"cdnet", *sys.stdlib_module_names}:
            known = [name for start, name in PROVIDERS.items() if f"{module}.".startswith(f"{start}.")]
            needed.add(canonicalize_name((known or installed[top])[0]))
    extras = PROJECT["optional-dependencies"]
    assert needed | LOADED == names(
        [*PROJECT["dependencies"], *extras["cuda13"], *extras["czi"], *extras["transformers"]]
    )
    assert not [name for name in names(PROJECT["dependencies"]) if name.startswith(("nvidia", "cu", "triton"))]


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    walk = os.walk(source / "cdnet", followlinks=True)
    assert held == {Path(folder, name).relative_to(source).as_posix() for folder, _, files in walk for name in files}
    assert {"cdnet/components/steps.py", "cdnet/pipelines/tcga_lung.py", "cdnet/report/templates/report.html"} <= held
    assert "cdnet/report/templates/results/survival.html" in held


def test_the_wheel_works_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "my site"
    options = ("--no-deps", "--no-index", "--no-compile", "--target", site)
    call(sys.executable, "-m", "pip", "install", *options, wheel, cwd=tmp_path)
    there = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert call(sys.executable, "-c", "import cdnet; print(cdnet.__file__)", **there).stdout.startswith(str(site))
    assert "epochs: 200" in call(site / "bin/cdnet", "settings", "--preset", "tiny", **there).stdout
    image = f"cdnet@sha256:{'0' * 64}"
    said = call(sys.executable, "-m", "cdnet.pipelines.tcga_lung", "--compile", "a.yaml", "--image", image, **there)
    assert not said.stderr
    check = next(yaml.safe_load_all((tmp_path / "a.yaml").read_text()))["root"]["dag"]["tasks"]["check-image"]
    assert check["inputs"]["parameters"]["version"]["runtimeValue"]["constant"] == PROJECT["version"]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "sdist", "git"])
def test_the_demo_and_the_viewer_run_in_a_fresh_environment(origin, request, tmp_path):
    """It downloads every dependency, at its newest. The git URL gives the last commit."""
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    package = f"git+{ROOT.as_uri()}" if origin == "git" else request.getfixturevalue(origin)
    call("venv/bin/pip", "install", package, cwd=tmp_path)
    result = json.loads(call("venv/bin/cdnet", "demo", "--json", cwd=tmp_path).stdout)
    assert result["metrics"]["auc"]["value"] > 0.8 and Path(result["report"]).is_file()
    with serving("venv/bin/cdnet", "view", cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}) as address:
        parts = get_with_parts(address) + get_with_parts(f"{address}/slides/0")
        parts += get_with_parts(f"{address}/slides/0/maps")
    for expected in ("/thumbnail", "/static/slide.js", "/bokeh.min.js", "/patches/0"):
        assert any(expected in part for part in parts), expected
    shutil.rmtree(tmp_path / "venv")
