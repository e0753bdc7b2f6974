"""How quickly `cdnet view` shows a large slide and a large cohort in Chromium, and the server's memory meanwhile.

    python -m benchmarks.viewer FOLDER [--cohort 10000] [--views 200]

The slide is JPEG, and 100,000 px wide. Its 50,000 patches have random features, 1,536 wide, since an encoder would take
hours. The cohort's slides have one tile each. Both are kept in FOLDER.
Chromium draws on the server's cores, with no GPU.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from playwright.sync_api import Page, sync_playwright

import cdnet
from benchmarks import measure
from benchmarks.cohorts import write_cohort
from benchmarks.gpu import slides
from tests.viewer.browsing import CHROMIUM_OPTIONS, IS_FILLED, wait_until

SIDE_PX, PATCH_PX, PATCH_UM, WIDTH = 100_000, 448, 112, 1536
_FIRST_PICTURE = """new Promise((done) => new PerformanceObserver((list) =>
  done((performance.timeOrigin + list.getEntries()[0].renderTime) / 1000),
).observe({ type: "element", buffered: true }))"""
"""When the browser painted the slide's overview, in seconds since 1970."""
_SHOWS_THUMBNAILS = """() => [...document.images].every(
  (image) => image.complete || image.getBoundingClientRect().top > innerHeight)"""


def large_slide(home: Path) -> tuple[Path, str, str]:
    """Returns a store, and the ids of the runs that tiled the large slide and that scored it."""
    store, slide, features = home / "store", home / "slides/s00.svs", home / "features"
    if not home.exists():
        slide.parent.mkdir(parents=True)
        slides.write_slide(slide, slides.JPEG, -(-SIDE_PX // slides.TILE_SIDE), levels=(1, 4, 16, 64))
        write_features(features, home / "labels.csv")
    given = {"slides": slide, "patch_um": PATCH_UM, "store": store, "settings": {"mil.classifier": "auto"}}
    scored = cdnet.evaluate(features, home / "labels.csv", **given)
    return store, tile(slide, store), scored.json["run"]


def write_features(folder: Path, sheet: Path) -> None:
    """The first slide is the large one, and a test slide. The others have few patches, and only train a model."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    xy = np.argwhere(np.ones((SIDE_PX // PATCH_PX + 1,) * 2)) * PATCH_PX
    rows = ["slide_id,patient_id,label,split"]
    for number in range(24):
        bag = rng.standard_normal((100 if number else len(xy), WIDTH), np.float32)
        bag[::10, :50] += 2 * (number % 2 == 0)
        with h5py.File(folder / f"s{number:02}.h5", "w") as file:
            file.update(features=bag, coords=xy[: len(bag)])
        rows.append(f"s{number:02},{number},{('tumour', 'normal')[number % 2]},{'test' if number < 4 else 'train'}")
    sheet.write_text("\n".join(rows))


def large_cohort(home: Path, size: int) -> tuple[Path, str, str]:
    """Returns a store, and the ids of the runs that tiled the slides and that scored random features of them."""
    store, features = home / "store", home / "features.parquet"
    if not home.exists():
        write_cohort(home, size)
        vectors = np.random.default_rng(0).standard_normal((size, 8), np.float32)
        pq.write_table(pa.table({"slide_id": [f"S{n:05}" for n in range(size)], "features": list(vectors)}), features)
    settings = {"mil.classifier": "mean_pooling", "mil.site_folds": 0}
    scored = cdnet.evaluate(features, home / "labels.csv", store=store, settings=settings)
    return store, tile(home / "slides", store), scored.json["run"]


def tile(source: Path, store: Path) -> str:
    return measure.cdnet("tile", "--slides", source, "--store", store, "--json").result["run"]


@contextmanager
def viewing(page: Page, store: Path, run: str) -> Iterator[psutil.Popen]:
    """Starts `cdnet view`, and opens its page."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "cdnet", "view", run, "--store", store]
    server = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    try:
        address = server.stdout.readline().strip()
        print(f"  {'The command prints its address':<60}{time.perf_counter() - start:6.2f} s")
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
    print(f"  {title:<60}{time.perf_counter() - start:6.2f} s", flush=True)


def time_slide(page: Page, server: psutil.Popen, views: int, is_scored: bool) -> None:
    for which in ("first", "second"):
        clicked = time.time()
        with timed(f"From the {which} click to a map that zooms"):
            page.click(".card", no_wait_after=True)
            page.wait_for_url("**/slides/*", wait_until="commit")
            wait_until(page, IS_FILLED, ["slide"])
        print(f"  {'… and to the first picture of the slide':<60}{page.evaluate(_FIRST_PICTURE) - clicked:6.2f} s")
        with timed("From the map to its layers"):
            wait_until(page, "(name) => slideMap.layers.get(name).visible", "attention" if is_scored else "tissue")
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
        print(f"  {f'A new view from 1× to 40×, with its layers: {title}':<60}{np.quantile(seconds, quantile):6.2f} s")
    for number in (views // 4, views // 2, views):
        print(f"  {f'The memory of the server after {number} views':<60}{megabytes[number - 1]:6.0f} MB")


def time_cohort(page: Page, order: str) -> None:
    for title, query in (("Sorting", f"?order={order}"), ("Page 100", "?page=100")):
        with timed(title):
            page.goto(page.url.partition("?")[0] + query)
            wait_until(page, _SHOWS_THUMBNAILS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cohort", type=int, default=10_000, help="the number of slides; 0 leaves the cohort out")
    parser.add_argument("--views", type=int, default=200)
    args = parser.parse_args()
    store, tiled, scored = large_slide(args.folder / "slide")
    cohort = large_cohort(args.folder / f"cohort-{args.cohort}", args.cohort) if args.cohort else None
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_OPTIONS)
        page = browser.new_page(viewport={"width": 1440, "height": 850})
        for run, layer in ((tiled, "its mask"), (scored, "attention")):
            print(f"A slide of {SIDE_PX:,} px, with {layer}")
            with viewing(page, store, run) as server:
                time_slide(page, server, args.views, run == scored)
        if cohort:
            store, tiled, scored = cohort
            for run, part, order in ((tiled, "thumbnails", "least"), (scored, "predictions", "worst")):
                print(f"A cohort of {args.cohort:,} slides, with {part}")
                with viewing(page, store, run):
                    time_cohort(page, order)


if __name__ == "__main__":
    main()
