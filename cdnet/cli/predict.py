"""`cdnet predict`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Option

from cdnet.cli.options import (
    STORE,
    Config,
    DryRun,
    FeaturesEncoder,
    Json,
    Pairs,
    PatchUm,
    Preset,
    Store,
    Target,
    carry_out,
)
from cdnet.config import DEFAULT_PRESET
from cdnet.errors import Refusal
from cdnet.wording import count

_MOST_LISTED = 20

app = typer.Typer()


@app.command()
def predict(
    context: typer.Context,
    model: Annotated[str | None, Option(metavar="URI", help="A run's model. Unset: the store's model in use.")] = None,
    slides: Annotated[list[str] | None, Option(metavar="SRC", help="A slide, or a folder of them. Repeatable.")] = None,
    features: Annotated[str | None, Option(metavar="SRC", help="Stored features, in place of slides.")] = None,
    labels: Annotated[list[str] | None, Option(metavar="SHEET", help="Patients, labels to score, or mpp.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Also copy the tables and heat maps here.")] = None,
    target: Target = None,
    features_encoder: FeaturesEncoder = None,
    patch_um: PatchUm = None,
    dry_run: DryRun = False,
    store: Store = STORE,
    project: Annotated[str | None, Option(metavar="NAME", help="The project whose model in use to take.")] = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Classify new slides with a stored model, flag those that it should not be trusted on, and draw heat maps."""
    from cdnet.store.uris import absolute

    if bool(slides) == (features is not None):
        raise Refusal("Give either --slides or --features.")
    if dry_run and not slides:
        raise Refusal("--dry-run forecasts tiling and embedding, and --features needs neither.")
    if out == "":
        raise Refusal("--out is empty.")
    pairs = [*(pairs or ()), *([f"predict.out={absolute(out)}"] if out else ())]
    carry_out("predict", context, slides=slides or (), pairs=pairs)


def verdicts(result: dict[str, Any]) -> Iterator[str]:
    """The lines that a person reads first."""
    from cdnet.report.tile_map import SUMMARY, chance
    from cdnet.store import tables
    from cdnet.store.uris import join, local_path

    rows = tables.read_table(local_path(result["predictions"])).to_pylist()
    flagged, maps = result["flagged"], result.get("heatmaps", {})
    if len(rows) > _MOST_LISTED:
        numbers = ", ".join(f"{n:,} {name}" for name, n in Counter(row["predicted"] for row in rows).most_common())
        yield f"{count(len(rows), 'slide')}: {numbers}; {sum(row['flagged'] for row in rows):,} flagged."
    else:
        width = max((len(row["slide_id"]) for row in rows), default=0)
        for row in rows:
            name, flag = row["predicted"], f"  FLAGGED, {row['reason']}" if row["flagged"] else ""
            yield f"{row['slide_id']:<{width}}  {name} ({chance(row[f'p_{name}'])}){flag}"
    if unscored := len(flagged.keys() - {row["slide_id"] for row in rows}):
        yield f"{count(unscored, 'slide')} could not be scored."
    yield f"{'Model':<12} {result['model']}"
    if "out" in result:
        yield f"{'Results':<12} {result['out']}"
        return
    yield f"{'By slide':<12} {result['predictions_csv']}"
    yield f"{'By patient':<12} {result['patient_predictions_csv']}"
    if len(maps) == 1:
        yield f"{'Heat maps':<12} {join(*maps.values(), SUMMARY)}"
    elif maps:
        yield f"{'Heat maps':<12} Add --out DIR to gather them from the store."
