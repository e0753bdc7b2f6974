"""Local copies of remote slides: fetched ahead of their reader, within a limit on disk space, and deleted once read."""

import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cdnet.config.storage import StorageSettings
from cdnet.graph.plan import PlannedSlide
from cdnet.parallel import map_concurrently, thread_pool
from cdnet.store import uris
from cdnet.store.backends import bucket_at, storage_at
from cdnet.store.backends.failures import ObjectGone
from cdnet.store.backends.remote import place_under
from cdnet.store.keys import digest
from cdnet.store.scratch import require_scratch_space, scratch_folder, scratch_limit
from cdnet.store.storage import ObjectInfo

CHANGED = "the file changed during the run"
_SLIDES_AT_ONCE = 3
_WAIT_SECONDS = 10


@dataclass(frozen=True)
class LocalSlide:
    """A slide that is ready to be opened on this machine."""

    number: int
    """The slide's position among those that were asked for."""
    path: str | None
    """The file to open, or None if the slide has changed since the run was planned."""
    folder: Path | None = None
    """For a remote slide, the folder to pass to `SlideCache.release` once it has been read."""


class SlideCache:
    """Limits the disk space of the copies. One slide is always let in, however large it is."""

    def __init__(self, settings: StorageSettings, tasks: int = 1) -> None:
        """`tasks` is the number of caches that share the disk."""
        free = shutil.disk_usage(tempfile.gettempdir()).free
        self._max_bytes = min(_most_bytes(settings), free / 2) / tasks
        self._reserved: dict[Path, int] = {}
        self._space_freed = threading.Condition()
        self._cancelled = threading.Event()

    @contextmanager
    def room(self, size: int) -> Iterator[Path]:
        """Waits until there is room for `size` bytes, and gives an empty folder for them."""
        folder = self._reserve(size)
        try:
            yield folder
        finally:
            self.release(folder)

    @contextmanager
    def whole(self, slide: PlannedSlide) -> Iterator[str | None]:
        """Gives the local path of a whole slide, or None if the slide has changed since the run was planned."""
        if uris.is_bucket(slide.path):
            with self.room(slide.size) as folder:
                yield self._fetch(slide, folder)
        else:
            yield slide.path

    def as_they_arrive(
        self, slides: Sequence[PlannedSlide], on_wait: Callable[[], None] = lambda: None
    ) -> Generator[list[LocalSlide]]:
        """Yields every slide once, in groups of those that are ready, while the next ones download.

        The caller releases each slide's folder. `on_wait` is called now and then during a long download.
        """
        local = []
        downloads: dict[int, Future[LocalSlide]] = {}
        for number, slide in enumerate(slides):
            if uris.is_bucket(slide.path):
                downloads[number] = Future()
            else:
                local.append(LocalSlide(number, slide.path))
        unstarted = iter(downloads)
        in_order = threading.Lock()

        def fetch_next() -> None:
            try:
                with in_order:  # Space is reserved in the order of reading, or later slides could shut out an earlier.
                    number = next(unstarted)
                    folder = self._reserve(slides[number].size)
                path = self._fetch(slides[number], folder)
                downloads[number].set_result(LocalSlide(number, path, folder))
            except Exception as error:
                downloads[number].set_exception(error)

        # A running download would make its folder again, so the folders are removed only after the threads have ended.
        with self, thread_pool(_SLIDES_AT_ONCE) as pool:
            try:
                for _ in downloads:
                    pool.submit(fetch_next)
                if local:
                    yield local
                yield from _in_ready_groups(deque(downloads.values()), on_wait)
            finally:
                self._cancel()

    def release(self, folder: Path | None) -> None:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            with self._space_freed:
                self._reserved.pop(folder, None)
                self._space_freed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        for folder in list(self._reserved):
            self.release(folder)

    def _cancel(self) -> None:
        """Stops the downloads, and the threads that wait for room."""
        with self._space_freed:
            self._cancelled.set()
            self._space_freed.notify_all()

    def _reserve(self, size: int) -> Path:
        def has_room() -> bool:
            return not self._reserved or sum(self._reserved.values()) + size <= self._max_bytes

        with self._space_freed:
            self._space_freed.wait_for(lambda: has_room() or self._cancelled.is_set())
            if self._cancelled.is_set():
                raise CancelledError
            require_scratch_space(size, "a slide")
            folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
            self._reserved[folder] = size
            return folder

    def _fetch(self, slide: PlannedSlide, folder: Path) -> str | None:
        remote_folder = _folder_of(slide.path)

        def fetch(uri: str) -> None:
            path = place_under(folder, remote_folder, uri)
            bucket_at(uri).download(planned_object(slide, uri), path, self._cancelled)

        try:
            map_concurrently(fetch, slide.stamps)
        except ObjectGone:
            return None
        return str(place_under(folder, remote_folder, slide.path))


def peak_bytes(settings: StorageSettings, slides: Sequence[PlannedSlide], shards: int) -> float:
    """Returns the most that the cache of one of the tasks which read these slides will hold."""
    sizes = [slide.size for slide in slides if uris.is_bucket(slide.path)]
    return max([min(_most_bytes(settings), sum(sizes) / shards), *sizes])


def _most_bytes(settings: StorageSettings) -> float:
    return min(settings.slide_cache_gb * 1e9, scratch_limit() / 2)


def planned_object(slide: PlannedSlide, uri: str) -> ObjectInfo:
    """Looks up one of a slide's files. Raises `ObjectGone` if it is not the version that the run was planned with."""
    info = storage_at(uri).stat()
    if info is None or info.stamp != slide.stamps[uri]:
        raise ObjectGone(CHANGED)
    return info


def with_slide_uri(message: str, local_path: str, slide: PlannedSlide) -> str:
    """Rewrites a reader's message about the copy at `local_path`, so that it names the slide itself."""
    return message.replace(_folder_of(local_path), _folder_of(slide.path))


def is_unchanged(slide: PlannedSlide) -> bool:
    """Returns whether the slide that was just read is the one that the run was planned with."""
    if uris.is_bucket(slide.path):
        return True  # Only the planned version is ever fetched.
    try:
        objects = []
        for file, stamp in slide.stamps.items():
            info = storage_at(file).stat()
            if info is None or info.stamp[:2] != stamp[:2]:  # The size and the modification time.
                return False
            objects.append(info)
        if [info.stamp for info in objects] == list(slide.stamps.values()):
            return True
        # Only a change time is new. That may hide other bytes, or mean that a pod's volume was given to its group.
        return slide.content == digest([(info.size, storage_at(info.uri).checksum(info)) for info in objects])
    except OSError:
        return False


def _in_ready_groups(pending: deque[Future[LocalSlide]], on_wait: Callable[[], None]) -> Iterator[list[LocalSlide]]:
    """Waits for the next slide, and yields it together with those after it that have arrived too."""
    while pending:
        while wait([pending[0]], _WAIT_SECONDS).not_done:
            on_wait()
        group = [pending.popleft().result()]
        while pending and pending[0].done() and not pending[0].exception():
            group.append(pending.popleft().result())
        yield group


def _folder_of(uri: str) -> str:
    return uri.rpartition("/")[0]
