"""What a store holds that nothing needs, and removing it."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from cdnet.errors import Refusal
from cdnet.graph import history
from cdnet.operations import needed_outputs
from cdnet.parallel import map_concurrently
from cdnet.promotion import registry
from cdnet.store.manifests import ATTEMPT, KEY
from cdnet.store.outputs import newest_outputs
from cdnet.store.storage import ObjectInfo, Storage

LEFTOVERS = "leftovers"
KINDS = {
    LEFTOVERS: "what killed attempts left",
    "checkpoints": "unfinished pre-training",
    "pack": "tiles for pre-training",
    "tile": "tile indices",
    "embed": "features",
    "slides": "slide tables",
    "feature_set": "feature sets",
    "evaluate": "models that were refused or replaced, and are not kept",
    "heatmap": "heat maps",
    "demo": "the demo's slides",
}
"""Nothing else is ever removed."""

_RESULTS = ("encoder", "predict", "report", "study")
"""Small, and someone may have noted where they are. No second training gives the same encoder."""
_KNOWN_AHEAD = ("tile", "pack", "embed")
"""The stages whose keys follow from a run's plan."""
_IN_OUTPUT = re.compile(rf"({KEY})/(?:(manifest-\d+\.json)|({ATTEMPT})/.*|\.[0-9a-f]{{32}})", re.DOTALL)
_CHECKPOINT = re.compile(r"(checkpoints/[0-9a-f]{32})/(?:[0-9a-f]{16}-\d{9}\.(?:safetensors|[0-9a-f]{32}\.partial))?")
_SKEW_SECONDS, _GRACE_SECONDS = 600, 3600

Entries = dict[str, ObjectInfo]


@dataclass
class Garbage:
    storage: Storage
    runs: list[str]
    models: list[tuple[str, str]]
    live: list[str]
    groups: dict[str, list[Entries]] = field(default_factory=lambda: defaultdict(list))
    """By kind: the objects of each output, checkpoint folder or attempt."""
    kept_bytes: int = 0

    def remove(self) -> None:
        """Manifests go first, so that a run which starts from then on finds none of these outputs."""
        doomed = {name: entry for groups in self.groups.values() for group in groups for name, entry in group.items()}
        manifests = self.storage.contents({name: doomed[name] for name in doomed if _is_manifest(name)})
        self._refuse_if_outdated()
        try:
            self.storage.delete(manifests)
            self._refuse_if_outdated()
        except BaseException:
            map_concurrently(lambda name: self.storage.create(name, manifests[name]), manifests)
            raise
        self.storage.delete(doomed.keys() - manifests)

    def _refuse_if_outdated(self) -> None:
        if (history.run_ids(self.storage), registry.kept_models(self.storage)) != (self.runs, self.models):
            raise Refusal("A run began or a model was promoted meanwhile, so nothing was removed. Try again.")


def find_garbage(storage: Storage, days: float) -> Garbage:
    """All but what a kept model or a live run needs, and what was made or used in the last `days`."""
    if not (run_ids := history.run_ids(storage)):
        raise Refusal(f"{storage.uri()} is not a cdnet store: it has no runs.")
    garbage = Garbage(storage, run_ids, registry.kept_models(storage), history.live_runs(storage))
    listed = storage.listing(*_RESULTS, *KINDS.keys() - {LEFTOVERS})
    outputs = {prefix: output for prefix, (output, _) in newest_outputs(storage, listed).items()}

    now = time.time()
    since = now - days * 86_400
    # The ids of a study's runs begin with its own.
    recent = {name for name in run_ids if history.started(name) >= since or name.startswith((*garbage.live,))}
    models = [uri for uri, _ in garbage.models]
    named = needed_outputs.named(storage, recent | {run_id for _, run_id in garbage.models}, models)
    unfinished = [run for run in history.runs(storage, recent) if history.standing(run).state != "finished"]
    needed = {name.rpartition("/")[0] for name in named}.union(
        *(needed_outputs.sought(r, outputs, models) for r in unfinished)
    )
    superseded = {model.rsplit("/", 2)[0] for model in registry.superseded_models(storage)}
    # Whatever was written since a live run began may be that run's.
    busy_since = min((history.started(run_id) - _SKEW_SECONDS for run_id in garbage.live), default=now)
    # With its manifest damaged, nothing tells a result from what a killed attempt left.
    undecided = {name.rpartition("/")[0] for name in listed if _is_manifest(name)} - outputs.keys()
    undecided = {key for key in undecided if key.startswith((*_RESULTS, "evaluate"))}

    def is_kept(kind: str, place: str, modified: float) -> bool:
        if modified >= busy_since:
            return True
        if kind == LEFTOVERS and place.rpartition("/")[0] in undecided:
            return True
        if kind == LEFTOVERS:
            return place in named or modified >= max(since, now - _GRACE_SECONDS)
        if kind in _RESULTS or place in needed or (kind == "evaluate" and place not in superseded):
            return True
        if kind == "checkpoints":
            return modified >= since or any(run.plan.trains_encoder for run in unfinished)
        # Packs are by far the largest, and are of no use to a run that has its encoder.
        return (kind != "pack" and modified >= since) or (kind not in _KNOWN_AHEAD and bool(garbage.live))

    attempts = {prefix: output.manifest.attempt for prefix, output in outputs.items()}
    for (kind, place), entries in _grouped(listed, attempts).items():
        if is_kept(kind, place, max(entry.modified for entry in entries.values())):
            garbage.kept_bytes += sum(entry.size for entry in entries.values())
        else:
            garbage.groups[kind].append(entries)
    return garbage


def _grouped(listed: Entries, attempts: Mapping[str, str]) -> dict[tuple[str, str], Entries]:
    """By kind and place. What is not named as the store names things is someone else's, and is in no group."""
    groups = defaultdict[tuple[str, str], Entries](dict)
    for name, entry in listed.items():
        if found := _CHECKPOINT.fullmatch(name):
            groups["checkpoints", found[1]][name] = entry
        elif found := _IN_OUTPUT.fullmatch(name):
            prefix, manifest, attempt = found.groups()
            if manifest or (attempt and attempt == attempts.get(prefix)):
                groups[prefix.partition("/")[0], prefix][name] = entry
            else:
                groups[LEFTOVERS, f"{prefix}/{attempt}" if attempt else name][name] = entry
    return groups


def _is_manifest(name: str) -> bool:
    return bool((found := _IN_OUTPUT.fullmatch(name)) and found[2])
