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
from cdnet.graph.stage import load_stages
from cdnet.graph.unedited import unedited_run
from cdnet.parallel import map_concurrently
from cdnet.store import tables
from cdnet.store.manifests import ATTEMPT, KEY
from cdnet.store.outputs import Output
from cdnet.store.records import is_sound
from cdnet.store.storage import Storage
from cdnet.store.uris import unchecked_paths

# This is not tied to the store's URI, since the store may have been moved.
_ATTEMPT = re.compile(rf"{KEY}/{ATTEMPT}\b")
_RUN_RECORD = re.compile(r"runs/[^/]+/(plan|[\w-]+-\d+)\.json")


def named(storage: Storage, run_ids: Iterable[str], uris: Iterable[str]) -> set[str]:
    """Returns, as FOLDER/KEY/ATTEMPT, the `uris`, each place in the runs' records, and each that those list in turn.

    The records are searched as text, so that no stage has to declare where in its output the URIs are.
    """

    def in_documents(folder: str) -> list[str]:
        documents = storage.read_under(folder)
        if damaged := [name for name, data in documents.items() if _RUN_RECORD.fullmatch(name) and not is_sound(data)]:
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
        with suppress(Refusal):  # A table that is lost or damaged leads nobody to its previews.
            found.update(_ATTEMPT.findall(" ".join(tables.read_table(path)["preview"].drop_null().to_pylist())))
    return found


def sought(runs: Iterable[Run], outputs: Mapping[str, Output], models: Sequence[str]) -> set[str]:
    """Returns, as FOLDER/KEY, the outputs that the stages of these unfinished runs may look for."""
    digests = {StoredEncoder.of(output).content for name, output in outputs.items() if name.startswith("encoder/")}
    for uri in models:  # The gate embeds with the encoder of the model in use.
        with suppress(Refusal):
            digests.add(str(ModelCard.at(uri).encoder))
    keys: set[str] = set()
    for run in runs:
        own = set(digests)
        for name in run.plan.encoders:
            with suppress(Refusal):  # An encoder that is gone cannot be used.
                if encoder := encoders.find(run, name):
                    own.add(encoder.content)
        for stage in load_stages(run.plan.stages):
            keys |= stage.keys(run, own) | stage.keys(unedited_run(run), own)
    return keys
