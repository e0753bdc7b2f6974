"""`cdnet view` in Chromium and over plain HTTP. It is one file, so that one process trains the model."""

import json
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import openslide
import psutil
import pytest
import requests
import simplejpeg

import cdnet
from cdnet.errors import Refusal
from tests.ops.commands import invoke
from tests.prediction.planting import CLASSES, picture
from tests.prediction.test_imported_maps import PLANTED as IMPORTED_PLANTED
from tests.prediction.test_imported_maps import TILE, home, trained  # noqa: F401
from tests.released.test_released import SAMPLES, unpack
from tests.slides.drawing import PURPLE, damage, error, write_leica, write_slide
from tests.support import by_slide, command, rows, write_sheet
from tests.viewer.browsing import draw_box, on_screen, root_of, seen, viewer, watched_page

SCANS = {"20x": (896, 0, 0), "40x": (1792, 0, 0), "offset": (896, 3000, 1111)}
"""A tile's side, and the corner of the scanned area."""
AREAS = {"attention": (2, 0, 3, 1), "blur": (1, 1, 2, 2), "tissue": (1, 0, 4, 2), "ink": (0.25, 0.5, 0.5, 1.5)}
"""The left, top, right and bottom of what each layer should mark, in tiles."""
ODD_ID = "<img src=x onerror=alert(1)> & 'ü'"


@pytest.fixture(scope="module")
def planted(study, tmp_path_factory):
    home = tmp_path_factory.mktemp("planted")  # noqa: F811
    slides = home / "slides"
    slides.mkdir()
    drawn = picture(3, 2, [(1, 0)])
    drawn[896:, 896:1792] = cv2.GaussianBlur(drawn[896:, 896:1792], (0, 0), 4)
    drawn[448:1344, 224:448] = (20, 60, 160)
    write_slide(slides / "20x.svs", drawn, levels=(1, 4))
    write_slide(slides / "40x.svs", cv2.resize(drawn, None, fx=2, fy=2), mpp=0.25, levels=(1, 8))
    write_leica(slides / "offset.scn", drawn, *SCANS["offset"][1:], side=9000)
    damage(write_slide(slides / f"{ODD_ID}.svs", picture(3, 2), levels=(1, 4)), [(1, 5)], "zeros")
    (slides / "broken.svs").write_bytes(b"not a slide")
    settings = {"predict.heatmaps": False, "reading.workers": 1}
    result = cdnet.predict(study.model, slides, store=home / "store", settings=settings)
    with viewer(home / "store") as address:
        yield SimpleNamespace(address=address, slides=slides, store=home / "store", result=result)


def get(address, status=200, **options):
    response = requests.get(address, timeout=120, **options)
    assert response.status_code == status, response.text
    return response


def slide_address(cohort_address, slide_id):
    [path] = re.findall(r'class="card" href="([^"?]+)', get(cohort_address, params={"search": slide_id}).text)
    return root_of(cohort_address).rpartition("/")[0] + path


def only_layer(page, name):
    for control in page.locator("[data-layer]:has([type=checkbox]:enabled)").all():
        control.locator("[type=checkbox]").set_checked(control.get_attribute("data-layer") == name)
    return seen(page).astype(int)


def box_of(page, is_marked):
    """Returns the left, top, right and bottom of some pixels of the map, in the page."""
    down, across = np.nonzero(is_marked)
    corner = page.locator("#map").bounding_box()
    return np.add([across.min(), down.min(), across.max() + 1, down.max() + 1], [corner["x"], corner["y"]] * 2)


def is_purple(pixels):
    is_near = np.abs(cv2.blur(pixels.astype(np.uint8), (3, 3)).astype(int)[..., 0] - PURPLE[0]) < 60
    return cv2.morphologyEx(is_near.astype(np.uint8), cv2.MORPH_OPEN, np.ones((31, 31))) > 0


@pytest.mark.parametrize("scan", SCANS)
def test_each_layer_lies_on_what_it_marks(browser, planted, scan):
    size, x, y = SCANS[scan]
    with watched_page(browser, slide_address(planted.address, scan)) as page:
        page.wait_for_selector("[data-patch]")
        bare = only_layer(page, None)
        assert page.inner_text("[data-layer=attention] label").strip().startswith(f"Attention for {CLASSES[1]}")
        for name, (left, top, right, bottom) in AREAS.items():
            marked = box_of(page, np.abs(only_layer(page, name) - bare).sum(axis=2) > 30)
            corners = (x + left * size, y + top * size), (x + right * size, y + bottom * size)
            expected = np.ravel([on_screen(page, *corner) for corner in corners])
            # A mask's pixel is 7 of the screen's, and the mask of ink is widened by one or two.
            assert np.abs(marked - expected).max() <= {"tissue": 8, "ink": 16}.get(name, 2), name
            if name == "attention":
                assert np.abs(box_of(page, is_purple(bare)) - marked).max() <= 3

        redness = np.dot(only_layer(page, "scores") - bare, (1, 0, -1))
        assert np.abs(box_of(page, redness > 100)[::2] - on_screen_across(page, x, size)).max() <= 2
        page.fill("[data-layer=scores] [type=range]", "0")
        assert (seen(page) == bare).all()

        page.click("[data-patch]")
        close_up = seen(page).astype(int)
        height, width, _ = close_up.shape
        assert is_purple(close_up)[height // 2 - 150 : height // 2 + 150, width // 2 - 150 : width // 2 + 150].all()


def on_screen_across(page, x, size):
    return [on_screen(page, x + column * size, 0)[0] for column in AREAS["attention"][::2]]


def test_a_real_slide_is_shown_at_full_resolution_and_the_next_run_uses_its_corrections(browser, shared, tmp_path):
    slide = shutil.copy(shared / "data/slides/ectopic-pancreas-20x.svs", tmp_path / "pancreas.svs")

    def tiles():
        given = ("--slides", slide, "--store", tmp_path / "store", "--set", "reading.workers=1", "--json")
        result = json.loads(invoke("tile", *given).stdout)
        return {(row["x"], row["y"], row["size"]) for uri in result["tiles"] for row in rows(uri)}

    before = tiles()
    size = min(before)[2]
    glass, tissue = (size, size, size), (6 * size, 6 * size, size)
    assert glass not in before and tissue in before

    with viewer(tmp_path / "store") as address, watched_page(browser, address) as page:
        page.click(".card")
        page.uncheck("[data-layer=tissue] [type=checkbox]")
        seen(page)
        page.click("text=Full resolution")
        assert page.inner_text("#magnification") == "19.0×"
        page.mouse.move(400, 400)
        page.mouse.wheel(0, 200)
        page.wait_for_selector("#magnification:not(:text('19.0×'))")
        page.evaluate("slideMap.lookAt(5000, 5000, slideMap.fullMagnification)")
        shown = seen(page)
        corner = page.locator("#map").bounding_box()
        left, top = np.subtract(on_screen(page, 4800, 4800), (corner["x"], corner["y"])).round().astype(int)
        with openslide.OpenSlide(slide) as reference:
            truth = np.asarray(reference.read_region((4800, 4800), 0, (401, 401)).convert("RGB"))
        ours = shown[top : top + 400, left : left + 400]
        assert error(ours, truth[:-1, :-1]) < 2 < 10 < error(ours, truth[1:, 1:])

        page.click("text=10×")
        page.set_viewport_size({"width": 800, "height": 760})
        page.wait_for_selector("#magnification:text-is('5.0×')")
        page.click("text=Fit")
        seen(page)
        for tool, (x, y, _) in (("add", glass), ("remove", tissue), ("remove", min(before))):
            draw_box(page, tool, x, y, x + size, y + size)
        page.click("[name=undo]")
        page.click("[name=save]")
        page.wait_for_selector("text=The next run will use")
        assert tiles() == before - {tissue} | {glass}

        page.reload()
        page.click("[name=undo]")
        page.click("[name=save]")
        page.wait_for_selector("text=The next run will use")
        assert tiles() == before | {glass}
        page.goto(f"{address}?show=edited")
        assert page.inner_text(".edited") == "edited"


def test_the_cohort_is_filtered_and_sorted_and_runs_are_compared(browser, study, tmp_path):
    predictions = by_slide(study.evaluated.json["predictions"])
    tested = [name for name, row in predictions.items() if row["split"] == "test"]
    flipped = {tested[0], min(predictions.keys() - tested)}
    sheet = [(name, f"p{name[1:]}", CLASSES[int(name[1:]) % 2 ^ (name in flipped)]) for name in predictions]
    labels = write_sheet(tmp_path / "labels.csv", [("slide_id", "patient_id", "label"), *sheet])
    settings = {"mil.classifier": "mean_pooling", "mil.folds": 3}
    second = cdnet.evaluate(study.feature_set, labels, store=study.store, settings=settings)
    wrong = {name for name, row in by_slide(second.json["predictions"]).items() if row["label"] != row["predicted"]}
    assert tested[0] in wrong

    with viewer(study.store, second.json["run"]) as address, watched_page(browser, address) as page:

        def listed():
            page.wait_for_load_state()
            return page.locator(".card > b").all_inner_texts()

        def choose(name, value):
            with page.expect_navigation():
                page.select_option(f"[name={name}]", value)

        assert listed() == sorted(predictions)
        assert page.evaluate("document.images[0].decode().then(() => document.images[0].naturalWidth)") == 400
        assert CLASSES[1] in page.inner_text("h1")
        choose("order", "worst")
        assert set(listed()[: len(wrong)]) == wrong
        choose("show", "errors")
        choose("split", "test")
        assert set(listed()) == wrong & set(tested)
        choose("show", "all")
        first, following, *_ = listed()
        page.click(".card")
        assert page.inner_text("h1") == first and "This is a test slide" in page.inner_text("#editor")
        page.wait_for_selector("[data-patch]")
        page.click("text=Next")
        assert page.inner_text("h1") == following
        page.go_back()  # The maps are now ready before the page has started.
        page.wait_for_selector("[data-patch]")
        assert (only_layer(page, "scores") != only_layer(page, None)).any()

        page.click("nav >> text=Runs")
        for result in (study.evaluated, second):
            page.check(f"[value='{result.json['run']}']")
        page.click("text=Compare the ticked runs")
        page.wait_for_selector("[data-chart] canvas")
        scores = [cell.split()[0] for cell in page.locator("tr:has-text('AUC on test') td").all_inner_texts()]
        assert scores == [f"{result.json['metrics']['auc']['value']:.3f}" for result in (study.evaluated, second)]
        assert page.locator("tr:has-text('mil.classifier') td").all_inner_texts() == ["dsmil", "mean_pooling"]
        assert f"{len(tested) - 1} test patients that they share" in page.inner_text("#paired")
        assert f"ROC curve for {CLASSES[1]}" in page.inner_text(".charts")
        page.goto(f"{address}/report")
        assert page.evaluate("document.images.length && [...document.images].every((one) => one.naturalWidth)")


def test_ids_stay_text_and_a_slide_that_cannot_be_shown_says_why(browser, planted):
    with watched_page(browser, planted.address) as page:
        page.click(".card:has-text('onerror')")
        assert page.inner_text("h1") == ODD_ID
        page.wait_for_selector("[data-patch]")
        page.evaluate("slideMap.lookAt(1300, 300, 20)")
        assert (only_layer(page, None)[200:400, 400:500] == 200).mean() > 0.8  # The damaged square is grey.
        page.goto(slide_address(planted.address, "broken"))
        assert "not a whole-slide image" in page.inner_text("#problem")

    moved = shutil.move(planted.slides / "40x.svs", planted.store.parent)
    try:
        with viewer(planted.store) as address:
            assert "no longer at" in get(slide_address(address, "40x")).text
            shutil.copy(planted.slides / "20x.svs", planted.slides / "40x.svs")
            assert "has changed since this run" in get(slide_address(address, "40x")).text
            get(f"{slide_address(address, '40x')}/layers/slide/0/0/0", 400)
    finally:
        Path(moved).replace(planted.slides / "40x.svs")


def test_only_the_viewers_own_pages_are_answered(planted):
    slide = slide_address(planted.address, "20x")
    square, root = f"{slide}/layers/slide/0/0/0", root_of(planted.address)
    get(square, headers={"Host": "localhost:9000", "Sec-Fetch-Site": "same-origin"})  # A tunnel may change the port.
    get(slide, headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})  # A link may be anywhere.
    edits = json.dumps({"strokes": [], "excluded": True, "reason": "", "number": 0})
    for headers in (
        {"Host": "rebound.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ):
        for address in (square, f"{root}/static/map.js"):
            get(address, 403, headers=headers)
        assert requests.post(f"{slide}/edits", edits, headers=headers, timeout=60).status_code == 403
    get(f"{slide}/edits", 405)
    assert not (planted.store / "edits").exists()

    key = root.rpartition("/")[2]
    for address in (square.replace(key, "0" * len(key)), root.removesuffix(key)):
        assert key not in get(address, 404).text
    for ending in ("/slides/99", "/slides/0/layers/other/0/0/0", "/slides/0/layers/slide/0/1/0", "?page=x", "x"):
        get(planted.address + ending, 404)
    get(f"{root}/static/%2e%2e%2fserver.py", 403)
    for body in ("", "[]", '{"strokes": [{"action": "add", "points": [[0, 0]]}]}'):
        assert requests.post(f"{slide}/edits", body, timeout=60).status_code == 400


def test_imported_features_are_drawn_on_the_slides_that_were_given(home, trained):  # noqa: F811
    with viewer(home / "store", trained.json["run"]) as address:
        assert "run it again with --slides" in get(slide_address(address, "s00")).text
        slide = slide_address(address, "s01")
        assert get(f"{slide}/maps").text.count("data-patch") == 8
        png = get(f"{slide}/layers/scores/0/0/0").content
    blue, _, red, _ = cv2.split(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED))
    side = TILE // 4
    warmth = (red > blue)[: 2 * side, side : 5 * side].reshape(2, side, 4, side).mean(axis=(1, 3))
    is_hot = warmth > 0.9
    assert [(column, row) for row, column in np.argwhere(is_hot).tolist()] == IMPORTED_PLANTED


@pytest.mark.parametrize("scheme", ["gcs", "s3"])
def test_slides_and_stores_in_buckets_are_shown_and_edited(request, planted, scheme):
    service = request.getfixturevalue(scheme)
    root = service.bucket()
    service.upload(planted.slides / "40x.svs", f"{root}/slides/40x.svs")
    invoke("tile", "--slides", f"{root}/slides", "--store", f"{root}/store", "--set", "reading.workers=1")
    with viewer(f"{root}/store") as address:
        remote, local = (slide_address(cohort, "40x") for cohort in (address, planted.address))
        for ending in ("thumbnail", "layers/slide/0/0/0", "layers/slide/4/7/1", "layers/tissue/1/0/0"):
            assert get(f"{remote}/{ending}").content == get(f"{local}/{ending}").content
        edits = {"strokes": [], "excluded": True, "reason": "<b>folded", "number": 0}
        first, again = (requests.post(f"{remote}/edits", json=edits, timeout=60) for _ in range(2))
        assert first.json() == {"number": 1} and again.status_code == 400
        assert "&lt;b&gt;folded" in get(remote).text


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_run_of_a_released_store_is_shown(sample, tmp_path):
    unpack(sample, tmp_path)
    with viewer(tmp_path / "store") as address:
        root = root_of(address)
        runs = re.findall(r'name="run" value="([^"]+)', get(root).text)
        assert runs
        for run in runs:
            assert 'class="card"' in get(f"{root}/runs/{run}").text
            get(f"{root}/runs/{run}/slides/0")
            get(f"{root}/compare", params={"run": [run, runs[0]]})
        assert simplejpeg.is_jpeg(get(f"{address}/slides/0/thumbnail").content)


def test_the_command_listens_on_loopback_alone_and_stops_at_ctrl_c(planted, tmp_path):
    # A shell's background job ignores SIGINT, and its children inherit that unless it has a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command("view", "--store", planted.store), stdout=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    with process:
        try:
            address = process.stdout.readline().strip()
            assert planted.result.json["run"] in get(address).text
            assert [one.laddr.ip for one in psutil.Process(process.pid).net_connections()] == ["127.0.0.1"]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0

    with pytest.raises(Refusal, match="no runs"), viewer(tmp_path):
        pass
    with pytest.raises(Refusal, match="no run 'other'"), viewer(planted.store, "other"):
        pass
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(Refusal, match="another program is using it"),
        viewer(planted.store, port=taken.getsockname()[1]),
    ):
        pass
