"""Local copies of a bucket's slides: fetched ahead of their reader, within a bound, and deleted once read."""

import queue
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cdnet.config.storage import StorageSettings
from cdnet.graph.plan import PlannedSlide
from cdnet.parallel import map_concurrently, thread_pool
from cdnet.store import bucket, downloads, uris
from cdnet.store.copies import place_under
from cdnet.store.keys import digest, file_crc32c
from cdnet.store.scratch import require_room, scratch_folder

CHANGED = "the file changed during the run"
_SLIDES_AT_ONCE = 3
_WAIT_SECONDS = 10


@dataclass(frozen=True)
class Copy:
    number: int
    """Of the slide, among those asked for."""
    path: str | None
    """None if the slide has changed since the run was planned."""
    folder: Path | None = None


class SlideCache:
    """One slide is always let in, however large. `tasks` is how many caches share the disk."""

    def __init__(self, settings: StorageSettings, tasks: int = 1) -> None:
        free = shutil.disk_usage(tempfile.gettempdir()).free
        self._most_bytes = min(settings.slide_cache_gb * 1e9, free / 2) / tasks
        self._held: dict[Path, int] = {}
        self._change, self._closed = threading.Condition(), threading.Event()

    @contextmanager
    def room(self, size: int) -> Iterator[Path]:
        """An empty folder, once there is room for so many bytes."""
        folder = self._reserve(size)
        try:
            yield folder
        finally:
            self.release(folder)

    @contextmanager
    def whole(self, slide: PlannedSlide) -> Iterator[str | None]:
        """The path to open, or None if the slide has changed."""
        if not uris.is_bucket(slide.path):
            yield slide.path
            return
        with self.room(size_of(slide)) as folder:
            yield self._fetch(slide, folder)

    def waves(
        self, slides: Sequence[PlannedSlide], on_wait: Callable[[], None] = lambda: None
    ) -> Generator[list[Copy]]:
        """Every slide once: each time all that have arrived, while the next ones do. Release each one's folder.

        `on_wait` is called now and then during a long download.
        """
        remote = {number: slide for number, slide in enumerate(slides) if uris.is_bucket(slide.path)}
        copies = deque(Future[Copy]() for _ in remote)
        todo, turn = queue.SimpleQueue[tuple[int, Future[Copy]]](), threading.Lock()
        for pair in zip(remote, copies, strict=True):
            todo.put(pair)

        def fetch_next() -> None:
            try:
                with turn:  # Room is taken in the order of reading, or later slides could shut an earlier one out.
                    number, copy = todo.get()
                    folder = self._reserve(size_of(slides[number]))
                copy.set_result(Copy(number, self._fetch(slides[number], folder), folder))
            except Exception as error:
                copy.set_exception(error)

        # A download that is under way would make its folder again, so the folders go only after the threads have ended.
        with self, thread_pool(_SLIDES_AT_ONCE) as pool, ExitStack() as first:
            first.callback(self._cancel)
            for _ in remote:
                pool.submit(fetch_next)
            if local := [Copy(number, slide.path) for number, slide in enumerate(slides) if number not in remote]:
                yield local
            while copies:
                while wait([copies[0]], _WAIT_SECONDS).not_done:
                    on_wait()
                wave = [copies.popleft().result()]
                while copies and copies[0].done() and not copies[0].exception():
                    wave.append(copies.popleft().result())
                yield wave

    def release(self, folder: Path | None) -> None:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            with self._change:
                self._held.pop(folder, None)
                self._change.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        for folder in list(self._held):
            self.release(folder)

    def _cancel(self) -> None:
        """Stops whatever waits for room, or is being fetched."""
        with self._change:
            self._closed.set()
            self._change.notify_all()

    def _reserve(self, size: int) -> Path:
        with self._change:
            while self._held and sum(self._held.values()) + size > self._most_bytes and not self._closed.is_set():
                self._change.wait()
            if self._closed.is_set():
                raise CancelledError
            require_room(size, "a slide", scratch_folder())
            self._held[folder := Path(tempfile.mkdtemp(dir=scratch_folder()))] = size
            return folder

    def _fetch(self, slide: PlannedSlide, folder: Path) -> str | None:
        home = slide.path.rpartition("/")[0]

        def fetch(uri: str) -> None:
            downloads.download(planned_blob(slide, uri), place_under(folder, home, uri), self._closed)

        try:
            map_concurrently(fetch, slide.stamps)
        except bucket.Gone:
            return None
        return str(place_under(folder, home, slide.path))


def planned_blob(slide: PlannedSlide, uri: str) -> bucket.Blob:
    """One of the slide's objects, unless it is no longer the one that its key was made from."""
    blob = bucket.stat(uri)
    if not blob or (blob.size, blob.generation) != slide.stamps[uri]:
        raise bucket.Gone(CHANGED)
    return blob


def renamed(reason: str, path: str, slide: PlannedSlide) -> str:
    """A reader's message about the copy at `path`, as it is about the slide itself."""
    return reason.replace(path.rpartition("/")[0], slide.path.rpartition("/")[0])


def size_of(slide: PlannedSlide) -> int:
    return sum(size for size, *_ in slide.stamps.values())


def stamp(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def is_unchanged(slide: PlannedSlide) -> bool:
    """Whether what was just read is what the run planned for. A bucket's slide is only ever read at that generation."""
    if uris.is_bucket(slide.path):
        return True
    try:
        now = {file: stamp(Path(file)) for file in slide.stamps}
        if now == slide.stamps:
            return True
        # A new change time alone may hide other bytes, or mean only that a pod's volume was given to its group.
        looks_same = all(now[file][:2] == known[:2] for file, known in slide.stamps.items())
        return looks_same and digest([(size, file_crc32c(Path(f))) for f, (size, *_) in now.items()]) == slide.content
    except OSError:
        return False
