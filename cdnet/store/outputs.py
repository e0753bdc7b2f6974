"""The cache of outputs: each attempt writes under a name of its own, and one create-only manifest commits it.

    STAGE/KEY/manifest-0.json    names the attempt that won, and its files
    STAGE/KEY/ATTEMPT/FILE

If a committed file or its manifest is lost or damaged, the next attempt commits `manifest-1.json`.
"""

import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cdnet.errors import Refusal, Unwritable
from cdnet.parallel import map_concurrently
from cdnet.store import integrity, manifests
from cdnet.store.backends import storage_at
from cdnet.store.keys import file_digest
from cdnet.store.manifests import Manifest
from cdnet.store.read_only import ReadOnlyStorage
from cdnet.store.storage import ObjectInfo, Storage
from cdnet.store.uris import absolute, require_text, unchecked_paths

Listing = Mapping[str, ObjectInfo]


@dataclass(frozen=True)
class Output:
    """A committed folder of files, with the facts that its stage recorded."""

    storage: Storage
    prefix: str
    """STAGE/KEY."""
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
        """Returns the local path of one of the files, after checking its digest."""
        uri = self.uri(name)
        [path] = unchecked_paths([uri])
        integrity.require([integrity.Expected(uri, path, self.manifest.digests[name])])
        return path


class Attempt:
    """A folder in which to write an output. Leaving the `with` block removes it, unless it was committed."""

    def __init__(self, storage: Storage, prefix: str) -> None:
        self._storage = storage
        self._prefix = prefix
        self._name = uuid.uuid4().hex[:12]
        self._stored_folder = f"{prefix}/{self._name}"
        self._is_committed = False
        self.folder = storage.workspace(self._stored_folder)
        self.uri = storage.uri(self._stored_folder)
        """Where the folder's files will be once they are committed."""

    def commit(self, **facts: Any) -> Output:
        """Returns this attempt's output or, if another attempt was committed first, that one's."""
        paths = [path for path in sorted(self.folder.rglob("*")) if path.is_file()]
        files = {path.relative_to(self.folder).as_posix(): path for path in paths}
        data = Manifest(
            attempt=self._name,
            sizes={name: path.stat().st_size for name, path in files.items()},
            digests={name: file_digest(path) for name, path in files.items()},
            facts=facts,
        ).dump()
        self._storage.publish(self._stored_folder)
        while True:
            [(winner, next_number)] = _look_up(self._storage, [self._prefix])
            if winner:
                return winner
            self._is_committed = self._storage.create(_manifest_name(self._prefix, next_number), data)
            if self._is_committed:
                # Parsed back, the facts have the types that a later lookup will give.
                return Output(self._storage, self._prefix, Manifest.parse(data, self.uri))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if not self._is_committed:
            self._storage.remove(self._stored_folder)
        if error:
            with self._storage.filling():  # If the error is that of a full disk, this names the disk.
                raise error


class Store:
    """Finds and commits outputs by their stage and key."""

    def __init__(self, uri: str, aside: str | None = None) -> None:
        """For a read-only store, `aside` is the local folder that takes the run's own records."""
        storage = open_storage(uri)
        self.storage = ReadOnlyStorage(storage, aside) if aside else storage

    def find(self, stage: str, key: str) -> Output | None:
        return self.find_all(stage, [key])[0]

    def find_all(self, stage: str, keys: Sequence[str]) -> list[Output | None]:
        """Finds the outputs in a few requests, however many keys there are."""
        prefixes = [f"{stage}/{key}" for key in keys]
        return [output for output, _ in _look_up(self.storage, prefixes)]

    def attempt(self, stage: str, key: str) -> Attempt:
        return Attempt(self.storage, f"{stage}/{key}")

    def ensure(self, stage: str, key: str, write: Callable[[Path], dict[str, Any] | None]) -> tuple[Output, bool]:
        """Returns the output, and whether it had to be made. `write` fills a folder and returns the output's facts."""
        output = self.find(stage, key)
        if output:
            return output, False
        with self.attempt(stage, key) as attempt:
            facts = write(attempt.folder) or {}
            return attempt.commit(**facts), True


def open_storage(uri: str) -> Storage:
    """Opens the storage of a store that the user has named."""
    uri = require_text(absolute(uri))
    storage = storage_at(uri)
    if storage.is_local and Path(uri).exists() and not Path(uri).is_dir():
        raise Refusal(f"The store {uri} is a file; it must be a folder.")
    return storage


def newest_outputs(storage: Storage, listed: Listing) -> dict[str, tuple[Output, int]]:
    """Returns, for each listed STAGE/KEY, the output of its newest manifest, intact or not, and that one's number."""
    numbers = _newest_numbers(listed)
    outputs = _read_outputs(storage, listed, numbers)
    return {prefix: (output, numbers[prefix]) for prefix, output in outputs.items()}


def _look_up(storage: Storage, prefixes: Sequence[str]) -> list[tuple[Output | None, int]]:
    """Returns, for each STAGE/KEY, its newest output if that is intact, and the number for its next manifest."""
    listed = storage.listing(*prefixes)
    numbers = _newest_numbers(listed)
    outputs = _read_outputs(storage, listed, numbers)

    # A listing takes time, and may have passed an attempt's folder just before it was filled and committed.
    incomplete = [prefix for prefix, output in outputs.items() if not _is_complete(output, listed)]
    listed |= storage.listing(*incomplete)
    for prefix in incomplete:
        if not _is_complete(outputs[prefix], listed):
            del outputs[prefix]

    suspects = [prefix for prefix, output in outputs.items() if _is_suspect(output, numbers[prefix], listed)]
    intact = map_concurrently(lambda prefix: _verify(outputs[prefix], numbers[prefix]), suspects)
    for prefix, is_intact in zip(suspects, intact, strict=True):
        if not is_intact:
            del outputs[prefix]
    return [(outputs.get(prefix), numbers.get(prefix, -1) + 1) for prefix in prefixes]


def _newest_numbers(listed: Listing) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for name in listed:
        match = manifests.NAME.fullmatch(name)
        if match:
            prefix = match["prefix"]
            numbers[prefix] = max(numbers.get(prefix, 0), int(match["number"]))
    return numbers


def _read_outputs(storage: Storage, listed: Listing, numbers: Mapping[str, int]) -> dict[str, Output]:
    prefixes = {_manifest_name(prefix, number): prefix for prefix, number in numbers.items()}
    found = manifests.read_manifests(storage, {name: listed[name] for name in prefixes})
    return {prefixes[name]: Output(storage, prefixes[name], manifest) for name, manifest in found.items()}


def _is_complete(output: Output, listed: Listing) -> bool:
    """Returns whether every file of the output is listed, with the size that its manifest gives."""
    for name, size in output.manifest.sizes.items():
        info = listed.get(f"{output.folder}/{name}")
        if info is None or info.size != size:
            return False
    return True


def _is_suspect(output: Output, number: int, listed: Listing) -> bool:
    """Returns whether a reader has marked the output as damaged, or a file of it was written after its manifest."""
    if f"{output.folder}/{manifests.SUSPECT_MARKER}" in listed:
        return True
    committed = listed[_manifest_name(output.prefix, number)].modified
    times = (listed[f"{output.folder}/{name}"].modified for name in output.manifest.sizes)
    return output.storage.is_local and max(times, default=0) > committed


def _verify(output: Output, number: int) -> bool:
    """Hashes a suspect output's files. If they were only copied or restored, the output is no longer suspect."""
    digests = {output.uri(name): digest for name, digest in output.manifest.digests.items()}
    for uri, path in zip(digests, unchecked_paths(list(digests)), strict=True):
        if not manifests.has_digest(path, digests[uri]):
            warnings.warn(f"{uri} is damaged or was edited, so it is not used.", stacklevel=1)
            return False
    output.storage.touch(_manifest_name(output.prefix, number))
    with suppress(Unwritable):
        output.storage.delete([f"{output.folder}/{manifests.SUSPECT_MARKER}"])
    return True


def _manifest_name(prefix: str, number: int) -> str:
    return f"{prefix}/manifest-{number}.json"
