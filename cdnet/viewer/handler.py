"""What all of the viewer's requests share: who may ask, how a page is rendered, and how an error is shown."""

import asyncio
import re
import traceback
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple

from tornado.web import HTTPError, RequestHandler, StaticFileHandler

from cdnet.errors import Refusal
from cdnet.report.html import templates_of
from cdnet.statistics.estimate import Estimate
from cdnet.viewer.catalogue import Catalogue, NotFound
from cdnet.wording import duration

HTML, JPEG = "text/html; charset=utf-8", "image/jpeg"

_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    # Bokeh writes its own style sheets into the page.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # Slides are patients' data, so the browser must not keep them on its disk.
}
_TEMPLATES = templates_of("cdnet.viewer")
_TEMPLATES.filters.update(duration=duration, estimate=lambda figure: Estimate(**figure))


class Forbidden(Refusal):
    """The request does not come from one of the viewer's own pages."""


class Reply(NamedTuple):
    content: bytes
    kind: str


class Guarded(RequestHandler):
    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        """Refuses other sites' pages. Any port is accepted, since an SSH tunnel may change it."""
        request = self.request
        if request.host_name not in _LOOPBACK_NAMES:  # Another site can point its own name at loopback.
            raise Forbidden("The viewer answers only at 127.0.0.1 or localhost.")
        own_origin = f"http://{request.host}"
        is_own = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        follows_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
        if request.headers.get("Origin", own_origin) != own_origin or not (is_own or follows_link):
            raise Forbidden("The viewer answers only its own pages.")

    def log_exception(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        if not isinstance(error, Refusal | HTTPError):
            traceback.print_exception(error)

    def write_error(self, status_code: int, **details: Any) -> None:
        """Answers in plain text, so that an id in the message stays text."""
        error = details["exc_info"][1] if "exc_info" in details else None
        message = HTTPStatus(status_code).phrase
        if isinstance(error, Refusal):
            statuses = {Forbidden: HTTPStatus.FORBIDDEN, NotFound: HTTPStatus.NOT_FOUND}
            self.set_status(statuses.get(type(error), HTTPStatus.BAD_REQUEST))
            message = str(error)
        elif status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
            message = "The viewer failed. The terminal that runs `cdnet view` shows why."
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write(message)


class Handler(Guarded):
    """A subclass has a method `respond`. It runs in a thread, so that the other requests go on meanwhile."""

    SUPPORTED_METHODS = ("GET",)
    respond: Callable[..., Reply]

    @property
    def catalogue(self) -> Catalogue:
        return self.settings["catalogue"]

    @property
    def page(self) -> int:
        """The number of the page of a long list that is asked for."""
        text = self.get_query_argument("page", "1")
        if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
            raise NotFound("There is no page of that number.")
        return int(text)

    async def get(self, *words: str) -> None:
        reply = await asyncio.to_thread(self.respond, *words)
        self.set_header("Content-Type", reply.kind)
        self.write(reply.content)

    post = get

    def html(self, template: str, **values: Any) -> Reply:
        return Reply(_TEMPLATES.get_template(template).render(root=self.settings["root"], **values).encode(), HTML)


class StaticFile(Guarded, StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        self.set_header("Cache-Control", "max-age=86400")  # The key in its address changes whenever the viewer starts.


class NoSuchPage(Guarded):
    def prepare(self) -> None:
        super().prepare()
        raise NotFound("There is no such page. Open the address that `cdnet view` printed: it changes at each start.")
