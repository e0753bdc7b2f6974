"""`cdnet gc`."""

import json
from typing import Annotated

import typer
from typer import Option

from cdnet.cli.options import Json, Store
from cdnet.config import DEFAULT_STORE
from cdnet.errors import Refusal
from cdnet.wording import examples

app = typer.Typer()


@app.command()
def gc(
    store: Store = DEFAULT_STORE,
    days: Annotated[float, Option("--days", min=0, help="Also keep what was made or used in so many days.")] = 30,
    delete: Annotated[bool, Option("--delete", help="Remove it. Without this, nothing is changed.")] = False,
    as_json: Json = False,
) -> None:
    """Show what can be deleted from the store."""
    from rich.filesize import decimal

    from cdnet.graph.history import LIVE_DAYS
    from cdnet.operations.garbage import FOLDERS, find_garbage
    from cdnet.store.outputs import open_storage

    if not days >= 0:
        raise Refusal(f"--days is a number of days, not {days}.")
    garbage = find_garbage(open_storage(store), days)
    kinds = {
        kind: {"count": len(groups), "bytes": sum(entry.size for group in groups for entry in group.values())}
        for kind in FOLDERS
        if (groups := garbage.groups.get(kind))
    }
    total = sum(found["bytes"] for found in kinds.values())
    if delete:
        garbage.remove()
    if as_json:
        kept = {"kept_bytes": garbage.kept_bytes, "live_runs": garbage.live}
        typer.echo(json.dumps({"deleted": delete, "bytes": total, "kinds": kinds, **kept}))
        return

    for kind, found in kinds.items():
        typer.echo(f"{kind:<12} {found['count']:>7,} {decimal(found['bytes']):>10}  {FOLDERS[kind].description}")
    freed = f"Freed {decimal(total)}." if delete else f"--delete would free {decimal(total)}."
    typer.echo(freed if kinds else "There is nothing to free.")
    recent = f", and the work of the last {days:g} days" if days else ""
    typer.echo(f"Keeping {decimal(garbage.kept_bytes)}: encoders, results, recent models with their features{recent}.")
    if garbage.live:
        typer.echo(f"Also keeping all that these unfinished runs may need: {examples(garbage.live, 5)}")
        typer.echo(f"A stopped run counts as live for {LIVE_DAYS} days, or until you remove its folder under runs/.")
