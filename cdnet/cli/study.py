"""`cdnet study`."""

import typer

app = typer.Typer()
