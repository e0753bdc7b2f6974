"""Which outputs some runs need: those that their records name, and those that an unfinished one would look for."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from cdnet.artifacts import encoders, slide_table
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.feature_set import FILE as FEATURE_SET
from cdnet.artifacts.model import ModelCard
from cdnet.errors import Corrupt, Refusal
from cdnet.graph.plan import RunRecord
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_concurrently
from cdnet.stages import embed, pack, tile
from cdnet.store import tables
from cdnet.store.manifests import ATTEMPT, KEY
from cdnet.store.outputs import Output
from cdnet.store.records import is_sound
from cdnet.store.storage import Storage
from cdnet.store.uris import unchecked_paths

# Not tied to the store's URI, since the store may have been moved.
_ATTEMPT = re.compile(rf"{KEY}/{ATTEMPT}\b")
_OF_A_RUN = re.compile(r"runs/[^/]+/(plan|[\w-]+-\d+)\.json")


def named(storage: Storage, run_ids: Iterable[str], uris: Iterable[str]) -> set[str]:
    """As STAGE/KEY/ATTEMPT: these places, all in the runs' plans and receipts, and all that those list in turn."""

    def in_documents(folder: str) -> list[str]:
        documents = storage.read_under(folder)
        if damaged := [name for name, data in documents.items() if _OF_A_RUN.fullmatch(name) and not is_sound(data)]:
            raise Corrupt(f"{storage.uri(damaged[0])} is damaged, so what its run needs is unknown.{RunRecord.REMEDY}")
        return _ATTEMPT.findall(b" ".join(documents.values()).decode(errors="replace"))

    found = {name for uri in uris for name in _ATTEMPT.findall(uri)}
    found.update(*map_concurrently(in_documents, [f"runs/{run_id}" for run_id in run_ids]))
    found.update(
        *map_concurrently(in_documents, [f"{name}/{FEATURE_SET}" for name in found if name.startswith("feature_set/")])
    )
    for path in unchecked_paths(
        [storage.uri(f"{name}/{slide_table.FILE}") for name in found if name.startswith("slides/")]
    ):
        with suppress(Refusal):  # a table that is lost or damaged leads nobody to its previews
            found.update(_ATTEMPT.findall(" ".join(tables.read_table(path)["preview"].drop_null().to_pylist())))
    return found


def sought(run: Run, outputs: Mapping[str, Output], models: Sequence[str]) -> set[str]:
    """As STAGE/KEY, for each of its slides: the index, the pack, and the features of any encoder that it could use."""
    indices = {f"tile/{tile.key(run, slide)}": slide for slide in run.plan.slides}
    tiled = [TiledSlide(slide, outputs[name].facts) for name, slide in indices.items() if name in outputs]
    found = set(indices)
    if run.plan.trains_encoder and not run.receipts("pretrain"):
        found |= {f"pack/{pack.key(run, member)}" for member in pack.members(tiled)}
    if run.plan.goal not in ("tile", "pretrain"):
        known = [StoredEncoder.of(output) for name, output in outputs.items() if name.startswith("encoder/")]
        for name in run.plan.encoders:
            with suppress(Refusal):  # one that is gone cannot be used
                known += filter(None, [encoders.find(run, name)])
        for uri in models:
            with suppress(Refusal):
                known.append(StoredEncoder(uri, str(ModelCard.at(uri).encoder)))
        known += embed.encoders_of(run) if run.receipts("pretrain") else []
        found |= {f"embed/{embed.key(slide, encoder)}" for encoder in set(known) for slide in tiled}
    return found
