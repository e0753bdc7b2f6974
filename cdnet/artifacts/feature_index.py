"""Which slides a folder of imported features holds. The store remembers that, since finding out reads every file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cdnet.errors import Unwritable
from cdnet.exchange.files import HDF5, has_suffix
from cdnet.mil.bags import BagInfo, Reader, index_bags
from cdnet.store.backends import is_bucket, storage_at
from cdnet.store.fingerprints import may_be_remembered
from cdnet.store.keys import digest
from cdnet.store.records import Record
from cdnet.store.storage import Storage


class FeatureIndex(Record):
    FORMAT = "feature index"
    bags: dict[str, tuple[int, int, str]]
    """By slide id: the position of its file in the list of files, its number of rows, and their digest."""


def index_features(files: Sequence[str], read: Reader, store: Storage | None, remember: bool) -> dict[str, BagInfo]:
    """Returns `index_bags`, from the store if no file has changed. A bucket's files are always read."""
    if store is None or any(map(is_bucket, files)):
        return index_bags(files, read)
    infos = [info for file in files if (info := storage_at(file).stat())]
    name = f"fingerprints/{digest(FeatureIndex.FORMAT, files, [(info.version, info.stamp) for info in infos])}"
    if known := FeatureIndex.recall(store, name):
        return {slide: BagInfo(files[at], rows, content, read) for slide, (at, rows, content) in known.bags.items()}

    remembers = remember and may_be_remembered(infos)
    bags = index_bags(files, read)
    if remembers and not any(map(_refers_to_other_files, files)):
        position = {file: at for at, file in enumerate(files)}
        index = FeatureIndex(bags={slide: (position[bag.file], bag.rows, bag.content) for slide, bag in bags.items()})
        with suppress(Unwritable):
            index.keep(store, name)
    return bags


def _refers_to_other_files(file: str) -> bool:
    """Those could change while this file stays as it is."""
    if not has_suffix(Path(file), HDF5):
        return False
    from cdnet.exchange import layouts  # This imports h5py.

    return layouts.refers_to_other_files(Path(file))
