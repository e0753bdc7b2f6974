"""The pages' blocks. A page's commands and Python run in order, and what cannot run here is checked."""

import ast
import csv
import importlib.util
import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from cdnet.cli.main import app
from cdnet.config.settings import load_settings
from cdnet.pretrain.job import Job
from tests.docs.pages import MANUAL, ROOT, commands
from tests.ops.commands import invoke
from tests.ops.conftest import api  # noqa: F401
from tests.ops.kubeflow_api import IMAGE

IMAGES = {"REPOSITORY@sha256:DIGEST": IMAGE, "$IMAGE": IMAGE}
ONLY_PARSED = re.compile(r"cdnet (demo|view|doctor .*--namespace|.*slurm\.yaml)")
"""The demo and the viewer have tests of their own, and this machine may have no GPU and no cluster."""
ONLY_FORECAST = re.compile(r"cdnet (study|run .*(warm_start|--encoder \S+@))")
"""A study trains many encoders, and published weights must be fetched."""
BEFORE = {
    "monitoring.md": "cdnet schedule create lung --cron @daily --image $IMAGE"
    " --slides $BUCKET/slides --labels $BUCKET/labels.csv --store $BUCKET/store"
}
"""What a page takes as done."""

each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


def filled(text, values):
    return re.sub(rf"(?<![\w$])({'|'.join(map(re.escape, values))})(?![\w.])", lambda found: values[found[0]], text)


def check_cdnet(*words):
    command, words = typer.main.get_command(app), list(words[: words.index(">")] if ">" in words else words)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    options = command.make_context("cdnet", words).params
    load_settings(options.get("preset") or "tiny", pairs=options.get("pairs") or ())


def script_of(words):
    """The file or package that `python` is given, and its arguments."""
    if words[0] != "-m":
        return ROOT / words[0], words[1:]
    file = Path(importlib.util.find_spec(words[1]).origin).resolve()
    return file.parent if file.name == "__init__.py" else file, words[2:]


def check_python(*words):
    script, arguments = script_of(words)
    source = "".join(file.read_text() for file in (script.glob("*.py") if script.is_dir() else [script]))
    if script.parent.name != "pipelines":  # those are run
        assert all(f'"{word}"' in source for word in arguments if word.startswith("--")), words


def check_paths(*words):
    assert all((ROOT / word).exists() for word in words if word.startswith(("tests", "manifests"))), words


def check_kubectl(*words):
    check_paths(*words)
    if "--overrides" in words:
        json.loads(words[words.index("--overrides") + 1])
    if "--" in words:
        check(words[words.index("--") + 1 :])


def check_make(*targets):
    assert set(targets) <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def check_pip(*words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name for names in re.findall(r"\[(.*?)]", " ".join(words)) for name in names.split(",")} <= set(extras)


CHECKS = {
    "cdnet": check_cdnet,
    "python": check_python,
    "torchrun": check_python,
    "pytest": check_paths,
    "kubectl": check_kubectl,
    "make": check_make,
    "pip": check_pip,
}
SYNTAX_ONLY = {"gcloud", "docker", "apptainer", "sbatch", "curl", "source", "export", "for", "do", "done"}


def check(words):
    if words[0] not in SYNTAX_ONLY and "=" not in words[0]:
        CHECKS[Path(words[0]).name](*words[1:])


@each_page
def test_its_blocks_are_sound(page, monkeypatch):
    monkeypatch.setenv("KF_PIPELINES_ENDPOINT", "http://127.0.0.1:9")
    parsers = {
        "sh": lambda text: subprocess.run(["bash", "-n"], input=text, text=True, check=True),
        "console": lambda text: next(commands("console", text)),
        "python": ast.parse,
        "json": lambda text: (Job.model_validate_json if '"packs"' in text else json.loads)(text),
        "text": str,
        "yaml": yaml.safe_load,
        "csv": lambda text: list(zip(*csv.reader(text.splitlines()), strict=True)),
    }
    for language, text in page.blocks:
        parsers[language](text)
        for words in commands(language, text):
            check(words)


def run_cdnet(words):
    line, file = shlex.join(words), None
    if ONLY_PARSED.match(line):
        return
    if ">" in words:
        *words, _, file = words
    done = invoke(*words[1:], *["--dry-run"] * bool(ONLY_FORECAST.match(line)))
    assert done.exit_code == 0, f"{line}\n{done.output}"
    if file:
        Path(file).write_text(done.stdout)


def run_pipeline_script(words, monkeypatch):
    script, arguments = script_of(words[1:])
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(script), run_name="__main__")
    assert "pipelineInfo" in Path(arguments[arguments.index("--compile") + 1]).read_text()


@pytest.mark.filterwarnings("ignore:.*(local runner|non-Python base image)")
@pytest.mark.parametrize(
    "page", [p for p in MANUAL if p.blocks and p.name != "tutorial.md"], ids=lambda page: page.name
)
def test_its_commands_and_python_run(page, places, gcs, api, monkeypatch):  # noqa: F811
    bucket = gcs.bucket()
    values = (
        places
        | IMAGES
        | {"gs://BUCKET": bucket, "s3://BUCKET": bucket, "$BUCKET": bucket, "http://localhost:8080": api.url}
    )
    if "cdnet run --slides gs://" in page.text:
        for name in ("slides", "labels.csv"):
            gcs.upload(name, f"{bucket}/{name}")
        gcs.upload("cdnet-store", f"{bucket}/store")
    names = {}
    for language, text in [("sh", BEFORE.get(page.name, "")), *page.blocks]:
        if language == "python":
            exec(compile(filled(text, values), page.name, "exec"), names)
        for words in commands(language, filled(text, values)) if language == "sh" else ():
            if words[0] == "cdnet":
                run_cdnet(words)
            elif words[0] == "python" and "pipelines" in shlex.join(words[1:3]):
                run_pipeline_script(words, monkeypatch)
