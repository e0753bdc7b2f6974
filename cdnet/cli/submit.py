"""`cdnet submit` and `cdnet schedule`."""

import typer

app = typer.Typer()
