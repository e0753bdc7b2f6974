"""What the pages name exists, with the default that they give it."""

import pkgutil
import re
from functools import cache
from urllib.parse import urlsplit

import pytest
import typer

from cdnet.cli.main import app
from cdnet.config.settings import Settings, flatten, load_settings
from cdnet.pipelines.placement import Cluster
from tests.docs.pages import CHANGELOG, MANUAL, ROOT, Page

SETTINGS = dict(flatten(Settings().model_dump()))
SETTING = rf"(?<![\w./-])(?:{'|'.join(Settings.model_fields)})\.(?!(?:json|yaml|py|md|parquet)\b)[a-z_]+\b"
PROGRAMS = ("kubectl", "gdc-client", "pip", "pytest", "make", "apt-get", "hf")

each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


def options_of(command):
    own = {option for parameter in command.params for option in parameter.opts}
    return own.union({"--help"}, *map(options_of, getattr(command, "commands", {}).values()))


def means(text, value):
    """Whether a page's way of writing a value, such as `5%`, `65,536` or `all`, gives this one."""
    text = text.strip("` ").replace(",", "").lower()
    if value is None or isinstance(value, bool | str):
        return text == str(value).lower() or (value is None and not re.search(r"^[\d.]+$", text))
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1) == pytest.approx(value)


@cache
def anchors_of(path):
    return Page(path).anchors


@pytest.mark.parametrize("page", [*MANUAL, CHANGELOG], ids=lambda page: page.name)
def test_its_links_resolve(page):
    for link in map(urlsplit, page.links):
        if not link.scheme:
            target = page.path.parent / link.path if link.path else page.path
            assert target.is_file(), link.geturl()
            assert not link.fragment or link.fragment in anchors_of(target.resolve()), link.geturl()


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in MANUAL[1:]} <= {link.partition("#")[0] for link in MANUAL[0].links}


def test_the_code_points_to_pages_that_exist():
    sources = [*ROOT.glob("[abcmp]*/**/*.py"), *ROOT.glob("manifests/**/*.yaml"), ROOT / "Dockerfile"]
    named = {name for file in sources for name in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8"))}
    assert named and named <= {f"docs/{page.name}" for page in MANUAL}


@each_page
def test_the_files_and_python_names_that_it_gives_exist(page):
    for span in page.spans:
        for path in re.findall(
            r"(?<![\w./])(?:acceptance|benchmarks|cdnet|components|manifests|pipelines|tests)/[\w./-]*", span
        ):
            assert (ROOT / path).exists(), span
        if found := re.match(r"cdnet(\.(?!version\b)\w+)+", span):
            assert pkgutil.resolve_name(found[0])


@each_page
def test_the_commands_and_options_that_it_names_exist(page):
    root = typer.main.get_command(app)
    parsers = (ROOT / "pipelines/command.py", ROOT / "acceptance/conftest.py", *ROOT.glob("benchmarks/**/*.py"))
    scripts = "".join(file.read_text() for file in parsers)
    for span in page.spans:
        command, words = root, span.split()
        if words[0] == "cdnet":
            for word in words[1:]:
                if not hasattr(command, "commands") or word.startswith("-"):
                    break
                command = command.commands[word]
        for option in re.findall(r"(?<![\w'-])--[a-z][a-z-]*", span) if words[0] not in PROGRAMS else ():
            assert option in options_of(command) or (command is root and f'"{option}"' in scripts), span


@each_page
def test_the_settings_that_it_names_exist_and_take_its_values(page):
    for span in page.spans:
        assert set(re.findall(SETTING, span)) <= SETTINGS.keys(), span
        for key, values in re.findall(rf"({SETTING})=([^\sA-Z]+)(?!\S)", span):
            for value in values.split("|"):
                load_settings(pairs=[f"{key}={value}"])


def stated_defaults(page):
    """As (name, preset, what the page says)."""
    for key, text in re.findall(rf"`({SETTING})`\s\(([\d.,e-]+%?)[),]", page.text):
        yield key, "tcga-lung", text
    for row in page.rows:
        names = re.findall(r"`([\w.-]+)`", row.get("Setting") or row.get("Option") or "")
        for column, preset in {"Default": "tcga-lung", "`tcga-lung`": "tcga-lung", "`tiny`": "tiny"}.items():
            if names and column in row:
                texts = row[column].split(", ") if len(names) > 1 else [row[column]]
                yield from ((name, preset, text) for name, text in zip(names, texts, strict=True))


def test_the_stated_defaults_are_the_real_ones():
    stated = [(page, *default) for page in MANUAL for default in stated_defaults(page)]
    for page, name, preset, text in stated:
        if name.startswith("--"):
            value = getattr(Cluster, name[2:].replace("-", "_"), None)
        else:
            values = dict(flatten(load_settings(preset).model_dump()))
            value = values[f"pretrain.{name}" if page.name == "pretraining.md" and "." not in name else name]
        assert means(text, value), f"{page.name} gives {name} as {text}, but it is {value}"
    assert len(stated) > 60
