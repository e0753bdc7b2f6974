"""`cdnet runs` and `cdnet models`."""

import typer

app = typer.Typer()
