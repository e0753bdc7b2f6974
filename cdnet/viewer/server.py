"""Starts the viewer's web server, on loopback only."""

import asyncio
import errno
import secrets
from collections.abc import Callable
from pathlib import Path

from bokeh.util.paths import static_path
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application

from cdnet.errors import Refusal
from cdnet.viewer import pages
from cdnet.viewer.catalogue import Catalogue
from cdnet.viewer.handler import NoSuchPage, StaticFile

LOOPBACK = "127.0.0.1"
_MOST_REQUEST_BYTES = 20_000_000


async def serve(store: str, run: str | None, port: int | None, on_start: Callable[[str], None]) -> None:
    """Serves the store's runs until it is cancelled. `on_start` is given the address of the run's page.

    Every address starts with a random key, since the other users of a shared machine can reach its loopback too.
    """
    catalogue = Catalogue(store)
    first_page = catalogue.first_page(run)
    root = f"/{secrets.token_hex(16)}"
    try:
        [socket] = bind_sockets(port or 0, LOOPBACK)
    except OSError as error:
        cause = "another program is using it" if error.errno == errno.EADDRINUSE else error.strerror
        raise Refusal(f"The viewer cannot listen on port {port}: {cause}. Give another --port.") from None
    server = HTTPServer(_application(catalogue, root), max_body_size=_MOST_REQUEST_BYTES)
    server.add_socket(socket)
    try:
        on_start(f"http://{LOOPBACK}:{socket.getsockname()[1]}{root}/{first_page}")
        await asyncio.Event().wait()
    finally:
        server.stop()
        await server.close_all_connections()


def _application(catalogue: Catalogue, root: str) -> Application:
    run = rf"{root}/runs/([\w-]+)"
    slide = rf"{run}/slides/(\d{{1,9}})"
    routes: list = [
        (rf"{root}/?(?:runs)?", pages.Runs),
        (rf"{root}/compare", pages.Comparison),
        (run, pages.CohortPage),
        (rf"{run}/report", pages.Report),
        (slide, pages.SlidePage),
        (rf"{slide}/thumbnail", pages.Thumbnail),
        (rf"{slide}/layers/(\w+)/(\d{{1,2}})/(\d{{1,4}})/(\d{{1,4}})", pages.LayerSquare),
        (rf"{slide}/maps", pages.Maps),
        (rf"{slide}/patches/(\d{{1,2}})", pages.TopPatch),
        (rf"{slide}/edits", pages.SlideEdits),
        (rf"{root}/static/(.+)", StaticFile, {"path": Path(__file__).parent / "static"}),
        (rf"{root}/bokeh/(bokeh(?:-api)?\.min\.js)", StaticFile, {"path": static_path() / "js"}),
    ]
    return Application(
        routes,
        default_handler_class=NoSuchPage,
        compress_response=True,
        log_function=lambda handler: None,  # A log of requests would show the key.
        catalogue=catalogue,
        root=root,
    )
