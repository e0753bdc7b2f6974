"""The step that joins the embedding shards into a feature set for each encoder."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from cdnet.artifacts import slide_table
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.feature_set import FILE, FeatureSet, SlideEntry
from cdnet.errors import Refusal
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_concurrently
from cdnet.stages import embed, tile
from cdnet.store.keys import digest
from cdnet.store.outputs import Output
from cdnet.store.uris import is_under, relative


def collect(run: Run) -> None:
    run.receipts("embed", required=True)
    slide_table.list_problems(run, run.failures("embed"))
    usable = tile.usable(run, run.plan.slides, "pack", "embed")
    sets = {encoder: _features(run, usable, encoder) for encoder in embed.encoders_of(run)}
    first = next(iter(sets.values()))
    damaged = {  # encoders that read different levels may lose different tiles
        found.slide.slide_id: max(output.facts["n_damaged"] for output in outputs)
        for found, *outputs in zip(usable, *sets.values(), strict=True)
    }
    slide_table.list_problems(run, {name: f"{n:,} of its tiles" for name, n in damaged.items() if n}, "lost to damage")

    results = slide_table.write_slide_table(run, damaged)
    uris = [_feature_set(run, encoder, usable, outputs, results["slides"]) for encoder, outputs in sets.items()]
    results |= {"features": [output.uri(embed.FILE) for output in first], "feature_set": uris[0], "feature_sets": uris}
    run.record("collect", TaskResult(results=results))
    if run.plan.goal == "run":
        slide_table.refuse_if_too_many_failed(run)


def _features(run: Run, usable: Sequence[TiledSlide], encoder: StoredEncoder) -> list[Output]:
    outputs = embed.find_all(run, usable, encoder)
    if None in outputs:
        slide = usable[outputs.index(None)].slide
        raise Refusal(f"The features of slide {slide.slide_id} were removed from the store during the run.")
    return [output for output in outputs if output]


def _rows(output: Output) -> int:
    """Not every manifest records it."""
    return output.facts.get("rows") or pq.read_metadata(output.path(embed.FILE)).num_rows


def _feature_set(
    run: Run, encoder: StoredEncoder, usable: Sequence[TiledSlide], outputs: Sequence[Output], slides: str
) -> str:
    def place(uri: str) -> str:
        return f"../../../{relative(uri, run.plan.store)}" if is_under(uri, run.plan.store) else uri

    def write(folder: Path) -> None:
        members = [
            SlideEntry(
                slide_id=found.slide.slide_id,
                slide=found.slide.content,
                mpp=found.facts["mpp"],
                file=place(output.uri(embed.FILE)),
                rows=rows,
                content=output.manifest.digests[embed.FILE],
                in_regions=bool(found.slide.regions),
            )
            for found, output, rows in zip(usable, outputs, map_concurrently(_rows, outputs), strict=True)
        ]
        feature_set = FeatureSet(
            encoder=StoredEncoder(place(encoder.uri), encoder.content),
            tiling=run.settings.tiling,
            slides=place(slides),
            members=members,
        )
        (folder / FILE).write_bytes(feature_set.dump())

    inputs = [(output.uri(), bool(found.slide.regions)) for found, output in zip(usable, outputs, strict=True)]
    key = digest(FeatureSet.VERSION, encoder, run.settings.tiling, slides, inputs)
    return run.store.ensure("feature_set", key, write)[0].uri(FILE)
