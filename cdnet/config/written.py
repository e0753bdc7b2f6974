"""Parsing settings from a YAML file or from `key=value`.

Values stay text until pydantic converts them, because YAML itself reads a class called "no" as false.
"""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import yaml

from cdnet.errors import Refusal

Values = dict[str, str | None]
"""Values by dotted key. None unsets a setting."""

_UNSET = ("~", "null", "Null", "NULL", "None")


def read_file(path: Path, lists: Collection[str]) -> Values:
    """Reads a YAML file. `lists` are the settings that take several values."""
    try:
        with path.expanduser().open("rb") as file:
            return _read_yaml(file, str(path), lists)
    except OSError as error:
        raise Refusal(f"Cannot read the settings file {path}: {error.strerror}.") from None


def read_pair(pair: str, sections: Collection[str] = (), lists: Collection[str] = ()) -> Values:
    """Parses `key=value`. Only a section, as in `mil={epochs: 20}`, is YAML, since a path may start with a bracket."""
    key, equals, text = (part.strip() for part in pair.partition("="))
    if not equals:
        raise Refusal(f"A setting is written key=value, such as mil.epochs=20, not {pair!r}.")
    if key.lower() in sections and text.startswith("{"):
        return _read_yaml(f"{key}: {text}", pair, lists)
    quoted = re.fullmatch(r"""(["'])(.*)\1""", text)
    return {key.lower(): _value(quoted[2] if quoted else text, bool(quoted))}


def read_list(value: Any) -> Any:
    """Parses a list's text: `[age, stage]`, or `age, stage`. A value that is not text is left to pydantic."""
    if not isinstance(value, str):
        return value or ()
    try:
        return yaml.load(value if value.startswith("[") else f"[{value}]", yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError("write a list as [age, stage], and quote a name that has a comma, colon or bracket") from None


def write_pair(key: str, value: Any) -> str:
    """Returns the `key=value` that `read_pair` reads back as this value, which may be a NumPy number."""
    if not isinstance(value, str | os.PathLike):
        return f"{key}={json.dumps(value.tolist() if hasattr(value, 'tolist') else value, ensure_ascii=False)}"
    text = os.fspath(value)
    pair = f"{key}={text}"
    return pair if text in read_pair(pair).values() else f'{key}="{text}"'


def _read_yaml(text: str | IO[bytes], source: str, lists: Collection[str]) -> Values:
    """Reads YAML's nodes, because its loaders silently drop the first of two equal keys or sections."""
    try:
        top = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None
    if top is None or not top.value:
        return {}
    if not isinstance(top, yaml.MappingNode):
        raise Refusal(f"{source} must hold sections of settings, such as `mil: {{epochs: 20}}`.")
    values: Values = {}
    lines: dict[str, int] = {}
    for key, node in _leaves(top):
        line = node.start_mark.line + 1
        if isinstance(node, yaml.ScalarNode):
            value = _value(node.value, bool(node.style))
        elif key in lists and all(isinstance(item, yaml.ScalarNode) for item in node.value):
            value = json.dumps([item.value for item in node.value], ensure_ascii=False)
        else:
            raise Refusal(f"Line {line} of {source} gives {key} several values, and it takes one.")
        first = values.setdefault(key, value)
        if first != value:
            raise Refusal(f"{source} sets {key} twice: {first} on line {lines[key]} and {value} on line {line}.")
        lines[key] = line
    return values


def _leaves(top: yaml.MappingNode) -> Iterator[tuple[str, yaml.Node]]:
    def name(key: yaml.Node) -> str:
        return key.value.lower() if isinstance(key, yaml.ScalarNode) else "?"

    for section, body in top.value:
        if isinstance(body, yaml.MappingNode):
            yield from ((f"{name(section)}.{name(key)}", value) for key, value in body.value)
        else:
            yield name(section), body


def _value(text: str, is_quoted: bool) -> str | None:
    return None if not text or (text in _UNSET and not is_quoted) else text
