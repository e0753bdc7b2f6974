"""Calls a Python function with a command's options, and prints its result."""

import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer

from cdnet.api import Result
from cdnet.errors import TooManyFailures
from cdnet.events import Listener
from cdnet.wording import printable


def arguments(context: typer.Context, **changes: Any) -> dict[str, Any]:
    """Returns the options that the command was given, named as the Python functions name them."""
    options = context.params | changes
    options["settings"] = options.pop("pairs")
    return {name: value for name, value in options.items() if value not in (None, ()) and name != "as_json"}


def call(function: Callable[..., Result], context: typer.Context, **changes: Any) -> None:
    from cdnet.cli.summary import summary

    as_json = context.params["as_json"]
    try:
        with terminal_session() as terminal:
            result = dict(function(**arguments(context, **changes), listener=terminal).json)
    except TooManyFailures as error:
        if error.result:
            show(error.result, as_json, summary(error.result))
        raise
    show(result, as_json, summary(result))
    if as_json and "report" in result:
        report = result.get("out_files", {}).get("report.html", result["report"])
        typer.echo(printable(f"Report: {report}"), err=True)


@contextmanager
def terminal_session() -> Iterator[Listener]:
    """Sends progress, warnings and whatever libraries print to standard error."""
    from cdnet.terminal import Terminal

    with Terminal() as terminal, redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: terminal.say(str(message), "yellow")
        try:
            yield terminal
        except KeyboardInterrupt:
            terminal.say("Interrupted. Run the same command again to resume.", "yellow")
            raise


def show(result: dict[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    """Prints the result as JSON, or else the lines."""
    text = json.dumps(result) if as_json else printable("\n".join(lines))
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.flush()
