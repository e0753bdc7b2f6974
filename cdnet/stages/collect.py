"""The step that joins the embedding shards into a feature set for each encoder."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from cdnet.errors import Refusal
from cdnet.stages import embed, ledger, tile
from cdnet.stages.encoders import Stored
from cdnet.stages.feature_set import FILE, FeatureSet, Member, relative
from cdnet.stages.run import Receipt, Run
from cdnet.stages.tile import Tiled
from cdnet.store.keys import digest
from cdnet.store.outputs import Output


def collect(run: Run) -> None:
    run.receipts("embed", required=True)
    ledger.list_problems(run, run.failures("embed"))
    usable = tile.usable(run, run.plan.slides, "pack", "embed")
    sets = {encoder: [_features(run, found, encoder) for found in usable] for encoder in embed.encoders_of(run)}
    first = next(iter(sets.values()))
    damaged = {found.slide.slide_id: output.facts["n_damaged"] for found, output in zip(usable, first, strict=True)}
    ledger.list_problems(run, {name: f"{n:,} of its tiles" for name, n in damaged.items() if n}, "lost to damage")

    results = ledger.write_ledger(run, damaged)
    uris = [_feature_set(run, encoder, usable, outputs, results["slides"]) for encoder, outputs in sets.items()]
    results |= {"features": [output.uri(embed.FILE) for output in first], "feature_set": uris[0], "feature_sets": uris}
    run.record("collect", Receipt(results=results))
    if run.plan.goal == "run":
        ledger.refuse_if_too_many_failed(run)


def _features(run: Run, tiled: Tiled, encoder: Stored) -> Output:
    if output := embed.find(run, tiled, encoder):
        return output
    raise Refusal(f"The features of slide {tiled.slide.slide_id} were removed from the store during the run.")


def _feature_set(run: Run, encoder: Stored, usable: Sequence[Tiled], outputs: Sequence[Output], slides: str) -> str:
    def write(folder: Path) -> None:
        members = [
            Member(
                slide_id=found.slide.slide_id,
                slide=found.slide.content,
                mpp=found.facts["mpp"],
                file=relative(output.uri(embed.FILE), folder, run.plan.store),
                rows=pq.read_metadata(output.path(embed.FILE)).num_rows,
                content=output.manifest.digests[embed.FILE],
            )
            for found, output in zip(usable, outputs, strict=True)
        ]
        feature_set = FeatureSet(
            encoder=Stored(relative(encoder.uri, folder, run.plan.store), encoder.content),
            tiling=run.settings.tiling,
            slides=relative(slides, folder, run.plan.store),
            members=members,
        )
        (folder / FILE).write_bytes(feature_set.dump())

    key = digest(FeatureSet.VERSION, encoder, run.settings.tiling, slides, [output.uri() for output in outputs])
    return run.store.ensure("feature_set", key, write)[0].uri(FILE)
