"""`cdnet attention`."""

import re
from typing import Annotated

import typer
from typer import Option

from cdnet.errors import Refusal

app = typer.Typer()


@app.command()
def attention(
    encoder: Annotated[list[str], Option(metavar="URI", help="A run's encoder or model. Repeat it to compare.")],
    slide: Annotated[str, Option("--slide", "--slides", metavar="FILE", help="One slide.")],
    at: Annotated[list[str] | None, Option(metavar="X,Y", help="A tile's level-0 corner. Repeatable.")] = None,
    mpp: Annotated[float | None, Option(metavar="UM", help="µm per pixel, in place of the slide's own.")] = None,
    heads: Annotated[bool, Option("--heads", help="Show each head as well as their mean.")] = False,
    out: Annotated[str, Option(metavar="FILE.jpg", help="Where to write the picture.")] = "attention.jpg",
) -> None:
    """Draw the paper's Figure 2: where in a tile each encoder's class token looks."""
    from cdnet.operations.attention import draw_attention
    from cdnet.store.uris import is_bucket, local_path

    if is_bucket(out) or not out.lower().endswith((".jpg", ".jpeg")) or not local_path(out).parent.is_dir():
        raise Refusal(f"--out must name a .jpg file in a local folder that exists, which {out} does not.")
    picture = draw_attention(encoder, slide, [_corner(text) for text in at or ()], mpp, heads)
    local_path(out).write_bytes(picture)
    typer.echo(out)


def _corner(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*\(?(-?\d{1,9})\s*[, ]\s*(-?\d{1,9})\)?\s*", text)):
        raise Refusal(f"--at takes a corner in whole pixels, such as 1792,896, not {text!r}.")
    return int(found[1]), int(found[2])
