"""Slides of pink tissue, some tiles of which are purple, and the command run in this process."""

import csv
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from cdnet.cli.main import app
from tests.slides.drawing import PINK, PURPLE, glass, texture

CLASSES = ("normal", "=1+1 <b>|tumour")
QUICK = {"preset": "tiny", "settings": {"mil.epochs": 15, "mil.folds": 3}}


def picture(columns, rows, planted=(), size=896, seed=0, colour=PINK):
    """Draws tissue with a column of glass on its left, so tile (column, row) starts at (column + 1, row) × size."""
    rng, drawn = np.random.default_rng(seed), glass((columns + 1) * size, rows * size)
    for column, row in np.ndindex(columns, rows):
        shade = np.add(PURPLE if (column, row) in planted else colour, rng.normal(0, 3, 3))
        tile = texture(size, size, shade, seed=rng.integers(2**30))
        drawn[row * size : (row + 1) * size, (column + 1) * size : (column + 2) * size] = tile
    return drawn


def command(*args):
    done = CliRunner().invoke(app, [*map(str, args)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
