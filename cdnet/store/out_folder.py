"""The folder of `--out`, on this machine or in a bucket.

It belongs to the user. So a record in it lists the files that cdnet wrote, with their checksums, and only those are
ever replaced or deleted. A new record is written before its files, and the old one is deleted after them. Whenever a
process is killed, some record therefore lists every file that it wrote.
"""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import google_crc32c

from cdnet.errors import ReadOnly, Refusal, Unwritable
from cdnet.parallel import map_concurrently
from cdnet.store.backends import bucket_at, storage_at
from cdnet.store.full_disk import naming_full_disk
from cdnet.store.keys import digest, file_crc32c
from cdnet.store.records import Record
from cdnet.store.scratch import draft_folder, locked
from cdnet.store.storage import ObjectInfo
from cdnet.store.uris import absolute, local_paths, require_text
from cdnet.wording import examples

RECORDS = ".cdnet-out"

Files = dict[str, str | bytes]
"""For each name in the folder, the URI of a stored file or else the content."""


class Entry(NamedTuple):
    source: str
    """A digest of the stored file's URI, or of the content. A stored file never changes, so neither needs reading."""
    size: int
    crc32c: int


class Written(Record):
    FORMAT = "list of results"
    REMEDY = " Give another --out, or empty this one."
    command: str
    files: dict[str, Entry]


class OutFolder:
    def __init__(self, uri: str) -> None:
        if not uri.strip():
            raise Refusal("--out is empty.")
        self.uri = require_text(absolute(uri))
        self._storage = storage_at(self.uri)
        if self._storage.stat():
            raise Refusal(f"--out must be a folder, and {self.uri} is a file.")

    def holds(self, name: str) -> bool:
        return self._storage.stat(name) is not None

    def commands(self) -> set[str]:
        """Returns the commands whose results are still in the folder."""
        records = self._records().values()
        present = set(self._storage.children())
        return {record.command for record in records if present & set(map(_top, record.files))}

    def check(self, tops: Collection[str]) -> None:
        """Refuses a folder in which writing under these top-level names would cost the user a file."""
        entries = _by_name(self._records().values())
        recorded_tops = set(map(_top, entries))
        listed = self._listing({*tops, *recorded_tops})
        # A user may add files to a folder of results. Any other use of its name is in the way.
        self._refuse_loss(
            {name: info for name, info in listed.items() if name in entries or _top(name) not in recorded_tops}, entries
        )

    def require_writable(self) -> None:
        probe = f".cdnet-probe-{os.getpid()}"
        with self._writing():
            if self._storage.is_local:
                Path(self.uri).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.uri).close()
                return
            self._storage.create(probe, b"")
            self._storage.delete([probe])

    def write(self, command: str, files: Files) -> None:
        """Puts these files in the place of any earlier results. The last of them appears last."""
        with self._writing(), ExitStack() as stack:
            if self._storage.is_local:
                Path(self.uri).mkdir(parents=True, exist_ok=True)
                with suppress(OSError):  # NFS cannot lock a folder.
                    stack.enter_context(locked(Path(self.uri)))
            records = self._records()
            entries = _by_name(records.values())
            listed = self._listing({_top(name) for name in (*files, *entries)})
            kept = self._current(files, entries, listed)
            outdated = {name: listed[name] for name in {*files, *entries} - kept.keys() if name in listed}
            self._refuse_loss(outdated, entries)

            new = _fetch({name: source for name, source in files.items() if name not in kept})
            described = kept | {name: _entry(files[name], content) for name, content in new.items()}
            record = Written(command=command, files=dict(sorted(described.items())))
            record_name = f"{RECORDS}/{digest(record)}.json"
            if record_name not in records:
                new = {record_name: record.dump(), **new}
            replace = self._replace_on_disk if self._storage.is_local else self._replace_in_bucket
            replace(outdated, new)
            self._storage.delete(records.keys() - {record_name})

    def _current(
        self, files: Files, entries: Mapping[str, list[Entry]], listed: Mapping[str, ObjectInfo]
    ) -> dict[str, Entry]:
        """Returns the files that are in place already. Two entries for a name mean that a write was cut short."""
        present = {name: entries[name] for name in files if name in listed and name in entries}
        return {
            name: entry for name, (entry, *more) in present.items() if not more and entry.source == _id(files[name])
        }

    def _replace_on_disk(self, outdated: Collection[str], new: Mapping[str, Path | bytes]) -> None:
        """Copies everything before it changes anything, so a full disk leaves the earlier results whole."""
        root = Path(self.uri)
        with draft_folder(root) as draft:
            for number, content in enumerate(new.values()):
                if isinstance(content, Path):
                    shutil.copyfile(content, draft / str(number))
                else:
                    (draft / str(number)).write_bytes(content)
            for name in outdated:
                (root / name).unlink()
            for folder in sorted({folder for name in outdated for folder in Path(name).parents[:-1]}, reverse=True):
                with suppress(OSError):  # It holds other files.
                    (root / folder).rmdir()
            for number, name in enumerate(new):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / str(number)).replace(root / name)

    def _replace_in_bucket(self, outdated: Collection[str], new: Mapping[str, Path | bytes]) -> None:
        bucket = bucket_at(self.uri)
        bucket.delete(outdated)
        names = list(new)
        for batch in (names[:1], names[1:-1], names[1:][-1:]):
            if not all(map_concurrently(lambda name: bucket.create(name, new[name]), batch)):
                raise Refusal(f"Another process is writing to {self.uri}. Give each command its own --out.")

    def _records(self) -> dict[str, Written]:
        listed = {name: info for name, info in self._listing([RECORDS]).items() if name.endswith(".json")}
        found = self._storage.contents(listed)
        return {name: Written.parse(data, self._storage.uri(name)) for name, data in found.items()}

    def _listing(self, tops: Collection[str]) -> dict[str, ObjectInfo]:
        try:
            return {name: info for name, info in self._storage.listing(*tops).items() if not name.endswith("/")}
        except OSError as error:
            raise Refusal(f"--out cannot be {self.uri}: {error.strerror}.") from None

    def _refuse_loss(self, at_stake: Mapping[str, ObjectInfo], entries: Mapping[str, Sequence[Entry]]) -> None:
        if foreign := sorted(at_stake.keys() - entries.keys()):
            raise Refusal(
                f"{self.uri} already holds {examples(foreign)}, which cdnet has no record of writing. "
                "Nothing was overwritten. Move that away, or give another --out."
            )

        def is_changed(name: str) -> bool:
            info = at_stake[name]
            return (info.size, self._storage.checksum(info)) not in [entry[1:] for entry in entries[name]]

        names = sorted(at_stake)
        verdicts = map(is_changed, names) if self._storage.is_local else map_concurrently(is_changed, names)
        if changed := [name for name, verdict in zip(names, verdicts, strict=True) if verdict]:
            raise Refusal(
                f"In {self.uri}, {examples(changed)} changed after cdnet wrote it. "
                "Nothing was overwritten. Rename your version, or give another --out."
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with naming_full_disk(self.uri):
                yield
        except (ReadOnly, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is read-only"
            raise Unwritable(f"Cannot write to {self.uri}: {cause}. Give another --out.") from error


def files_under(uri: str, folder: str) -> Files:
    """Returns the files of a stored folder, named as they would be in `folder`."""
    parent, _, own_name = uri.rstrip("/").rpartition("/")
    listed = storage_at(parent).listing(own_name)
    visible = [name for name in sorted(listed) if "/." not in name and not name.endswith("/")]
    return {f"{folder}/{name.partition('/')[2]}": listed[name].uri for name in visible}


def within(folder: str, files: Mapping[str, str | bytes]) -> Files:
    return {f"{folder}/{name}": source for name, source in files.items()}


def _top(name: str) -> str:
    return name.partition("/")[0]


def _by_name(records: Collection[Written]) -> dict[str, list[Entry]]:
    entries = defaultdict(list)
    for record in records:
        for name, entry in record.files.items():
            entries[name].append(entry)
    return dict(entries)


def _fetch(files: Files) -> dict[str, Path | bytes]:
    """Replaces each URI by a local path, whose content has been checked against the store's manifest."""
    uris = [source for source in files.values() if isinstance(source, str)]
    paths = dict(zip(uris, local_paths(uris), strict=True))
    if gone := [uri for uri, path in paths.items() if not path.is_file()]:
        raise Refusal(f"{examples(gone)} is gone, perhaps freed by `cdnet gc`. Repeat the run to make it.")
    return {name: paths[source] if isinstance(source, str) else source for name, source in files.items()}


def _id(source: str | bytes) -> str:
    return digest(source if isinstance(source, str) else source.hex())


def _entry(source: str | bytes, content: Path | bytes) -> Entry:
    if isinstance(content, Path):
        return Entry(_id(source), content.stat().st_size, file_crc32c(content))
    return Entry(_id(source), len(content), google_crc32c.value(content))
