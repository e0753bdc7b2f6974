"""Runs commands in this process, which is seconds quicker than starting another."""

import json

import pytest
from typer.testing import CliRunner

from cdnet.cli.main import app
from cdnet.errors import Refusal


def invoke(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def said(*args):
    done = invoke(*args)
    assert done.exit_code == 0, done.output
    return done.output


def result(*args):
    done = invoke(*args, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) | {"stderr": done.stderr}


def refusal(*args):
    with pytest.raises(Refusal) as caught:
        invoke(*args)
    return str(caught.value)
