"""What a store holds that nothing needs, and removing it."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain

from cdnet.errors import Refusal
from cdnet.graph import history
from cdnet.graph.order import STAGES
from cdnet.graph.stage import Folder, load_stages
from cdnet.operations import needed_outputs
from cdnet.parallel import map_concurrently
from cdnet.promotion import registry
from cdnet.store.manifests import ATTEMPT, KEY
from cdnet.store.outputs import Output, newest_outputs
from cdnet.store.storage import ObjectInfo, Storage

LEFTOVERS = "leftovers"
FOLDERS = {
    LEFTOVERS: Folder("what killed attempts left"),
    **{name: folder for stage in load_stages(STAGES) for name, folder in stage.folders.items()},
    "demo": Folder("the demo's slides"),
}
"""Nothing outside these folders is ever removed. Leftovers may lie in any of them."""

_IN_OUTPUT = re.compile(rf"({KEY})/(?:(manifest-\d+\.json)|({ATTEMPT})/.*|\.[0-9a-f]{{32}})", re.DOTALL)
_CHECKPOINT = re.compile(r"(checkpoints/[0-9a-f]{32})/(?:[0-9a-f]{16}-\d{9}\.(?:safetensors|[0-9a-f]{32}\.partial))?")
_SKEW_SECONDS = 600
"""How far the clocks of two machines may differ."""
_GRACE_SECONDS = 3600
"""A younger leftover may be an attempt that is still under way."""

Entries = dict[str, ObjectInfo]


@dataclass
class Garbage:
    storage: Storage
    runs: list[str]
    models: list[tuple[str, str]]
    live: list[str]
    groups: dict[str, list[Entries]] = field(default_factory=lambda: defaultdict(list))
    """For each kind, the objects of each output, checkpoint folder or attempt that can go."""
    kept_bytes: int = 0

    def remove(self) -> None:
        """Manifests go first, so that a run which starts from then on finds none of these outputs."""
        doomed: Entries = {}
        for group in chain.from_iterable(self.groups.values()):
            doomed |= group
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
    """Returns all but what a kept model or a live run needs, and what was made or used in the last `days`."""
    run_ids = history.run_ids(storage)
    if not run_ids:
        raise Refusal(f"{storage.uri()} is not a cdnet store: it has no runs.")
    garbage = Garbage(storage, run_ids, registry.kept_models(storage), history.live_runs(storage))
    listed = storage.listing(*FOLDERS.keys() - {LEFTOVERS})
    outputs = {prefix: output for prefix, (output, _) in newest_outputs(storage, listed).items()}
    rules = _Retention(garbage, days, listed, outputs)
    attempts = {prefix: output.manifest.attempt for prefix, output in outputs.items()}
    for (kind, place), entries in _grouped(listed, attempts).items():
        if rules.keeps(kind, place, max(entry.modified for entry in entries.values())):
            garbage.kept_bytes += sum(entry.size for entry in entries.values())
        else:
            garbage.groups[kind].append(entries)
    return garbage


class _Retention:
    """The rules for what stays."""

    def __init__(self, garbage: Garbage, days: float, listed: Entries, outputs: Mapping[str, Output]) -> None:
        storage = garbage.storage
        self._now = time.time()
        self._recent_since = self._now - days * 86_400
        self._has_live_runs = bool(garbage.live)
        # Whatever was written since a live run began may be that run's.
        starts = [history.start_time(run_id) - _SKEW_SECONDS for run_id in garbage.live]
        self._busy_since = min(starts, default=self._now)

        # The id of a child run begins with its parent's.
        recent = {name for name in garbage.runs if name.startswith(tuple(garbage.live))}
        recent |= {name for name in garbage.runs if history.start_time(name) >= self._recent_since}
        unfinished = [run for run in history.runs(storage, recent) if history.status(run).state != "finished"]
        self._may_resume_training = any(run.plan.trains for run in unfinished)

        models = [uri for uri, _ in garbage.models]
        makers = {run_id for _, run_id in garbage.models}
        makers |= {name for name in garbage.runs if any(history.is_child(run_id, name) for run_id in makers)}
        self._named = needed_outputs.named(storage, recent | makers, models)
        self._needed = {attempt.rpartition("/")[0] for attempt in self._named}
        self._needed |= needed_outputs.sought(unfinished, outputs, models)
        self._superseded = {model.rsplit("/", 2)[0] for model in registry.superseded_models(storage)}
        self._damaged = {name.rpartition("/")[0] for name in listed if _is_manifest(name)} - outputs.keys()

    def keeps(self, kind: str, place: str, modified: float) -> bool:
        if modified >= self._busy_since:
            return True
        if kind == LEFTOVERS:
            return self._keeps_leftover(place, modified)
        folder = FOLDERS[kind]
        if folder.keep == "always" or place in self._needed:
            return True
        if kind == "evaluate" and place not in self._superseded:
            return True
        if folder.keep == "recent" and modified >= self._recent_since:
            return True
        if kind == "checkpoints":
            return self._may_resume_training
        return self._has_live_runs and not folder.has_keys_ahead

    def _keeps_leftover(self, place: str, modified: float) -> bool:
        kind = place.partition("/")[0]
        is_result = FOLDERS[kind].keep == "always" or kind == "evaluate"
        if is_result and place.rpartition("/")[0] in self._damaged:
            return True  # With its manifest damaged, nothing tells a result from what a killed attempt left.
        return place in self._named or modified >= max(self._recent_since, self._now - _GRACE_SECONDS)


def _grouped(listed: Entries, attempts: Mapping[str, str]) -> dict[tuple[str, str], Entries]:
    """Groups the objects by kind and place. One that the store would not have named so is someone else's."""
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
    match = _IN_OUTPUT.fullmatch(name)
    return bool(match and match[2])
