"""How quickly `cdnet view` shows a large slide and a large cohort in Chromium, and the server's memory meanwhile.

    python -m benchmarks.viewer FOLDER [--cohort 10000] [--views 200]

The slide is JPEG, 100,000 px wide, and has 50,000 patches of MobileNetV3's features. The cohort's slides have one tile
each. Making them takes some minutes, so they are kept in FOLDER. Chromium draws without a GPU, on the server's cores.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Page, sync_playwright

import cdnet
from benchmarks.cohorts import write_cohort
from benchmarks.gpu import slides
from tests.viewer.browsing import CHROMIUM_OPTIONS, IS_FILLED, wait_until

ENCODER = "mobilenetv3_small_100.lamb_in1k@20x"
SIDE_PX = 100_000
_SHOWS_THUMBNAILS = """() => [...document.images].every(
  (image) => image.complete || image.getBoundingClientRect().top > innerHeight)"""


def large_slide(home: Path) -> tuple[Path, str]:
    """Returns a store and the id of a prediction for the large slide."""
    store, slide = home / "store", home / "large.svs"
    if not slide.exists():
        write_cohort(home, 20)
        slides.write_slide(slide, slides.JPEG, -(-SIDE_PX // slides.TILE_SIDE), levels=(1, 4, 16, 64))
    settings = {"mil.classifier": "auto"}
    model = cdnet.run(home / "slides", home / "labels.csv", encoder=ENCODER, store=store, settings=settings).model
    return store, cdnet.predict(model, slide, store=store, settings={"predict.heatmaps": False}).json["run"]


def large_cohort(home: Path, size: int) -> tuple[Path, str]:
    if not home.exists():
        write_cohort(home, size)
    settings = {"pretrain.encoder": "cdnet", "pretrain.max_steps": 4, "mil.classifier": "mean_pooling"}
    result = cdnet.run(home / "slides", home / "labels.csv", store=home / "store", preset="tiny", settings=settings)
    return home / "store", result.json["run"]


@contextmanager
def viewing(page: Page, store: Path, run: str) -> Iterator[psutil.Popen]:
    """Starts `cdnet view`, and opens its page."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "cdnet", "view", run, "--store", store]
    server = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    try:
        address = server.stdout.readline().strip()
        print(f"  {'The command prints its address':<52}{time.perf_counter() - start:6.2f} s")
        with timed("The cohort page, with the thumbnails in view"):
            page.goto(address)
            wait_until(page, _SHOWS_THUMBNAILS)
        yield server
    finally:
        server.terminate()
        server.wait()


@contextmanager
def timed(title: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"  {title:<52}{time.perf_counter() - start:6.2f} s", flush=True)


def time_slide(page: Page, server: psutil.Popen, views: int) -> None:
    for which in ("first", "second"):
        with timed(f"From the {which} click to the whole slide"):
            page.click(".card", no_wait_after=True)
            page.wait_for_url("**/slides/*", wait_until="commit")
            wait_until(page, IS_FILLED, ["slide"])
        with timed("… and from then to the attention"):
            wait_until(page, "() => slideMap.layers.has('attention')")
            wait_until(page, IS_FILLED)
        if which == "first":
            page.go_back()

    rng = np.random.default_rng(0)
    seconds, megabytes = [], []
    for _ in range(views):
        place = [*rng.uniform(0.1 * SIDE_PX, 0.9 * SIDE_PX, 2), 2 ** rng.uniform(0, np.log2(40))]
        start = time.perf_counter()
        page.evaluate("(place) => slideMap.lookAt(...place)", place)
        wait_until(page, IS_FILLED)
        seconds.append(time.perf_counter() - start)
        megabytes.append(server.memory_info().rss / 1e6)
    for title, quantile in (("median", 0.5), ("95th percentile", 0.95), ("slowest", 1)):
        print(f"  {f'A new view from 1× to 40×, with its layers: {title}':<52}{np.quantile(seconds, quantile):6.2f} s")
    for number in (views // 4, views // 2, views):
        print(f"  {f'The memory of the server after {number} views':<52}{megabytes[number - 1]:6.0f} MB")


def time_cohort(page: Page) -> None:
    for title, query in (("The worst predictions first", "?order=worst"), ("Page 100", "?page=100")):
        with timed(title):
            page.goto(page.url.partition("?")[0] + query)
            wait_until(page, _SHOWS_THUMBNAILS)
    with timed("From a click to a slide"):
        page.click(".card")
        wait_until(page, IS_FILLED, ["slide"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cohort", type=int, default=10_000, help="the number of slides; 0 leaves the cohort out")
    parser.add_argument("--views", type=int, default=200)
    args = parser.parse_args()
    slide = large_slide(args.folder / "slide")
    cohort = large_cohort(args.folder / f"cohort-{args.cohort}", args.cohort) if args.cohort else None
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_OPTIONS)
        page = browser.new_page(viewport={"width": 1440, "height": 850})
        print(f"A slide of {SIDE_PX:,} px")
        with viewing(page, *slide) as server:
            time_slide(page, server, args.views)
        if cohort:
            print(f"A cohort of {args.cohort:,} slides")
            with viewing(page, *cohort):
                time_cohort(page)


if __name__ == "__main__":
    main()
