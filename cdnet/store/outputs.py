"""The cache: each attempt writes under a name of its own, and one create-only manifest commits it.

    STAGE/KEY/manifest-0.json    names the attempt that won, and its files
    STAGE/KEY/ATTEMPT/FILE

If a committed file or its manifest is lost or damaged, the next attempt commits `manifest-1.json`.
"""

import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cdnet.errors import Unwritable
from cdnet.parallel import map_concurrently
from cdnet.store import integrity, manifests
from cdnet.store.keys import file_digest
from cdnet.store.manifests import Manifest
from cdnet.store.read_only import ReadOnlyObjects
from cdnet.store.storage import ObjectInfo, Storage
from cdnet.store.uris import absolute, require_text, unchecked_paths


@dataclass(frozen=True)
class Output:
    """A committed folder of files, with the facts that its stage recorded."""

    storage: Storage
    prefix: str
    manifest: Manifest

    @property
    def facts(self) -> dict[str, Any]:
        return self.manifest.facts

    @property
    def folder(self) -> str:
        return f"{self.prefix}/{self.manifest.attempt}"

    def uri(self, name: str = "") -> str:
        return self.storage.uri(f"{self.folder}/{name}")

    def path(self, name: str) -> Path:
        """Where the file can be read, once it has been checked."""
        [path] = unchecked_paths([self.uri(name)])
        integrity.require([integrity.Expected(self.uri(name), path, self.manifest.digests[name])])
        return path

    def is_whole(self, listed: Mapping[str, ObjectInfo]) -> bool:
        found = ((listed.get(f"{self.folder}/{name}"), size) for name, size in self.manifest.sizes.items())
        return all(entry and entry.size == size for entry, size in found)


class Attempt:
    """A folder to fill. Unless it is committed first, leaving the `with` block removes it."""

    def __init__(self, storage: Storage, prefix: str) -> None:
        self._objects, self._prefix, self._name = storage, prefix, uuid.uuid4().hex[:12]
        self._keep = False
        self.folder = storage.workspace(f"{prefix}/{self._name}")
        self.uri = storage.uri(f"{prefix}/{self._name}")
        """Where the folder's files will be."""

    def commit(self, **facts: Any) -> Output:
        """This attempt's output or, if another was committed first, that one."""
        files = {p.relative_to(self.folder).as_posix(): p for p in sorted(self.folder.rglob("*")) if p.is_file()}
        manifest = Manifest(
            attempt=self._name,
            sizes={name: path.stat().st_size for name, path in files.items()},
            digests={name: file_digest(path) for name, path in files.items()},
            facts=facts,
        )
        self._objects.publish(f"{self._prefix}/{self._name}")
        while True:
            output, generation = _latest(self._objects, [self._prefix])[0]
            if output:
                return output
            if self._objects.create(_manifest(self._prefix, generation), data := manifest.dump()):
                self._keep = True
                return Output(self._objects, self._prefix, Manifest.parse(data, self.uri))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if not self._keep:
            self._objects.remove(f"{self._prefix}/{self._name}")
        if error:
            with self._objects.filling():
                raise error


class Store:
    def __init__(self, uri: str, aside: str | None = None) -> None:
        """A store that is read-only keeps the run's own records in the folder `aside`."""
        self.storage = ReadOnlyObjects(open_storage(uri), Path(aside)) if aside else open_storage(uri)

    def find(self, stage: str, key: str) -> Output | None:
        return self.find_all(stage, [key])[0]

    def find_all(self, stage: str, keys: Sequence[str]) -> list[Output | None]:
        """In a few requests, however many keys there are."""
        return [output for output, _ in _latest(self.storage, [f"{stage}/{key}" for key in keys])]

    def attempt(self, stage: str, key: str) -> Attempt:
        return Attempt(self.storage, f"{stage}/{key}")

    def ensure(self, stage: str, key: str, write: Callable[[Path], dict[str, Any] | None]) -> tuple[Output, bool]:
        """The output, and whether `write`, which fills a folder and returns its facts, had to be called."""
        if output := self.find(stage, key):
            return output, False
        with self.attempt(stage, key) as attempt:
            return attempt.commit(**write(attempt.folder) or {}), True


def open_storage(uri: str) -> Storage:
    return integrity.objects_at(require_text(absolute(uri)))


def newest_outputs(storage: Storage, listed: Mapping[str, ObjectInfo]) -> dict[str, tuple[Output, int]]:
    """For each listed key, what its newest manifest names, whole or not, and that manifest's generation."""
    return _outputs(storage, listed, _generations(listed))


def _generations(listed: Mapping[str, ObjectInfo]) -> dict[str, int]:
    newest = defaultdict[str, int](int)
    for found in filter(None, map(manifests.NAME.fullmatch, listed)):
        newest[found[1]] = max(newest[found[1]], int(found[2]))
    return dict(newest)


def _outputs(
    storage: Storage, listed: Mapping[str, ObjectInfo], newest: Mapping[str, int]
) -> dict[str, tuple[Output, int]]:
    prefixes = {_manifest(prefix, generation): prefix for prefix, generation in newest.items()}
    read = manifests.read_manifests(storage, {name: listed[name] for name in prefixes})
    return {prefixes[name]: (Output(storage, prefixes[name], read[name]), newest[prefixes[name]]) for name in read}


def _latest(storage: Storage, prefixes: Sequence[str]) -> list[tuple[Output | None, int]]:
    """The newest manifest's output if it is sound, and the generation that the next manifest would have."""
    listed = storage.listing(*prefixes)
    newest = _generations(listed)
    outputs = {prefix: output for prefix, (output, _) in _outputs(storage, listed, newest).items()}
    if lacking := [prefix for prefix, output in outputs.items() if not output.is_whole(listed)]:
        # A listing takes time, and may have passed an attempt's folder just before it was filled and committed.
        listed |= storage.listing(*lacking)
    lost = {prefix for prefix in lacking if not outputs[prefix].is_whole(listed)}
    doubted = [key for key in outputs if key not in lost and _is_doubted(outputs[key], newest[key], listed)]
    cleared = map_concurrently(lambda prefix: _clear(outputs[prefix], newest[prefix]), doubted)
    lost.update(prefix for prefix, is_sound in zip(doubted, cleared, strict=True) if not is_sound)
    return [(None if prefix in lost else outputs.get(prefix), newest.get(prefix, -1) + 1) for prefix in prefixes]


def _is_doubted(output: Output, generation: int, listed: Mapping[str, ObjectInfo]) -> bool:
    """Whether a reader found it damaged, or one of its files was written after its manifest."""
    folder, committed = output.folder, listed[_manifest(output.prefix, generation)].modified
    times = (listed[f"{folder}/{name}"].modified for name in output.manifest.sizes)
    is_edited = output.storage.can_be_edited and max(times, default=0) > committed
    return is_edited or f"{folder}/{manifests.DOUBT}" in listed


def _clear(output: Output, generation: int) -> bool:
    """Hashes its files. If they were only copied or restored, it is not doubted again."""
    digests = {output.uri(name): digest for name, digest in output.manifest.digests.items()}
    for uri, path in zip(digests, unchecked_paths([*digests]), strict=True):
        if not manifests.has_digest(path, digests[uri]):
            warnings.warn(f"{uri} is damaged or was edited, so it is not used.", stacklevel=1)
            return False
    output.storage.touch(_manifest(output.prefix, generation))
    with suppress(Unwritable):
        output.storage.delete([f"{output.folder}/{manifests.DOUBT}"])
    return True


def _manifest(prefix: str, generation: int) -> str:
    return f"{prefix}/manifest-{generation}.json"
