"""`cdnet view`."""

from contextlib import suppress
from typing import Annotated

import typer
from typer import Argument, Option

from cdnet.cli.options import Store
from cdnet.config import DEFAULT_STORE

app = typer.Typer()


@app.command()
def view(
    run: Annotated[
        str | None, Argument(metavar="[RUN]", help="A run's id, or the start or end of one. By default, the newest.")
    ] = None,
    store: Store = DEFAULT_STORE,
    port: Annotated[
        int, Option("--port", metavar="N", min=0, max=65535, help="The port on 127.0.0.1. By default, any free one.")
    ] = 0,
) -> None:
    """Look at a run's slides, masks and heat maps in a browser, correct the masks, and compare runs."""
    import asyncio

    from cdnet.viewer.server import serve

    def announce(address: str) -> None:
        typer.echo(
            "Open this address in a browser. Whoever has it can see the slides. Ctrl-C stops the viewer.", err=True
        )
        typer.echo(address)

    with suppress(KeyboardInterrupt):
        asyncio.run(serve(store, run, port, announce))
