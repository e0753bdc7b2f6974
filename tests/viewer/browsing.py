"""Starting the viewer, and driving its pages in Chromium. The benchmark uses this too."""

import asyncio
import io
import queue
import threading
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image

from cdnet.viewer.server import serve

IS_FILLED = """(names) => {
  const map = window.slideMap;
  if (!map) return false;
  const { x_range: across, y_range: down } = map.plot;
  const extent = [across.start, down.start, across.end, down.end];
  return [...map.layers].every(([name, { visible, tile_source: source }]) => {
    if (!visible || (names && !names.includes(name))) return true;
    const zoom = source.get_level_by_extent(extent, map.element.clientHeight, map.element.clientWidth);
    const squares = source.get_tiles_by_extent(extent, zoom);
    return squares.every(([x, y]) => source.tiles.get(source.tile_xyz_to_key(x, y, zoom))?.finished);
  });
}"""
"""Whether every square in view has been drawn, in the named layers or else in all that are on."""

CHROMIUM_OPTIONS = ["--proxy-server=127.0.0.1:9", "--disable-gpu"]
"""Chromium reaches only loopback, and draws on the CPU rather than on an emulated GPU, which is far slower."""

_TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


@contextmanager
def viewer(store, run=None, port=0):
    """Serves a store from a thread of this process, and gives the address that `cdnet view` would print."""
    started = queue.Queue()

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        try:
            with suppress(asyncio.CancelledError):
                await serve(str(store), run, port, lambda address: started.put((address, loop, task)))
        except Exception as error:
            started.put(error)

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    first = started.get(timeout=120)
    if isinstance(first, Exception):
        raise first
    address, loop, task = first
    try:
        yield address
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()


def root_of(address):
    return address.partition("/runs")[0]


@contextmanager
def watched_page(browser, address):
    """Gives a page at this address. Leaving it fails if there was an error in the console, or an outside request."""
    page = browser.new_page(viewport={"width": 1280, "height": 760})
    page.set_default_timeout(120_000)
    faults = []
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("request", lambda request: request.url.startswith(root_of(address)) or faults.append(request.url))
    try:
        page.goto(address)
        yield page
    finally:
        page.close()
    assert not faults


def wait_until(page, function, argument=None):
    """Playwright's own `wait_for_function` needs `eval`, which the viewer's pages forbid."""
    page.evaluate(
        f"""async (argument) => {{
          const end = Date.now() + 120000;
          while (!({function})(argument)) {{
            if (Date.now() > end) throw new Error("It never came true.");
            await new Promise((done) => setTimeout(done, 10));
          }}
        }}""",
        argument,
    )


def seen(page):
    """Returns the RGB pixels of the map on the screen, once it is filled."""
    wait_until(page, IS_FILLED)
    page.evaluate(_TWO_FRAMES)
    return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=page.locator("#map").bounding_box()))).convert("RGB"))


def on_screen(page, x, y):
    """Returns where in the page a level-0 point is."""
    return page.evaluate(
        """(point) => {
          const [x, y] = slideMap.toMicrons(point);
          const { x_range: across, y_range: down } = slideMap.plot;
          const box = slideMap.element.getBoundingClientRect();
          const [right, below] = [(x - across.start) / across.span, (down.end - y) / down.span];
          return [box.x + box.width * right, box.y + box.height * below];
        }""",
        [x, y],
    )


def draw_box(page, tool, left, top, right, bottom):
    """Drags the mouse around a box of level-0 pixels."""
    page.check(f"[name=tool][value={tool}]")
    first, *others = (
        on_screen(page, *corner) for corner in ((left, top), (right, top), (right, bottom), (left, bottom))
    )
    page.mouse.move(*first)
    page.mouse.down()
    for corner in (*others, first):
        page.mouse.move(*corner, steps=3)
    page.mouse.up()
