"""Slides in a bucket give what the same bytes give on disk."""

import hashlib
import json
import shutil
import threading
import time
from pathlib import Path

import pytest
import tifffile

from cdnet.artifacts import tile_index
from cdnet.config.storage import StorageSettings
from cdnet.errors import Refusal
from cdnet.executors.local import execute
from cdnet.graph.estimates import estimate
from cdnet.models.folder import save_encoder
from cdnet.slide_io import inventory, ranged, slide_cache
from cdnet.slide_io.slide_cache import CHANGED, SlideCache
from cdnet.slide_io.sources import TCGA_BUCKET, local_slide
from cdnet.slides.workers import Workers
from cdnet.store import partial
from cdnet.store.backends.failures import BucketError
from cdnet.store.backends.remote import RemoteStorage
from cdnet.store.scratch import scratch_folder
from cdnet.store.uris import local_path
from tests.fault_proxy import FAULTS
from tests.models.helpers import untrained
from tests.slides.drawing import damage, glass, paint, write_leica, write_slide
from tests.support import by_slide, run_stages


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder, picture = tmp_path_factory.mktemp("slides"), paint(glass(4480, 3584), 500, 400, 3000, 2800)
    write_slide(folder / "sound.svs", picture, levels=(1, 4, 7, 28))
    write_slide(folder / "no scale.svs", picture, mpp=None, levels=(1, 7))
    # Zeros are valid pixels here, so a decoder that strayed into a hole would see black.
    with tifffile.TiffWriter(folder / "raw.tif") as tiff:
        for step in (1, 4, 7):
            level = picture[:1792:step, :2688:step]
            tiff.write(level, tile=(128, 128), description="Aperio Image Library|MPP = 0.5", metadata=None)
    damage(shutil.copy(folder / "raw.tif", folder / "raw-damaged.tif"), [(0, 0), (1, 1)], "empty", page=2)
    damage(shutil.copy(folder / "raw.tif", folder / "raw-gap.tif"), [(1, 1)], "empty", page=0)
    damage(shutil.copy(folder / "sound.svs", folder / "damaged.svs"), [(0, 0), (1, 1)], "noise", page=2)
    write_leica(folder / "leica.scn", picture[:1792, :1792], 500, 500, 3000)
    (folder / "cut.svs").write_bytes((folder / "sound.svs").read_bytes()[:900_000])
    (folder / "noise.svs").write_bytes(b"not a slide" * 99_999)
    (folder / "empty.svs").touch()
    return folder


def outcome(run):
    """Returns all that tiling gave, with each file's digest and each key."""
    table = by_slide(local_path(run.result()["slides"]))
    files = {
        t.slide.slide_id: (t.output.prefix, t.output.manifest.digests) for t in tile_index.stored(run, run.plan.slides)
    }
    return {name: (row | {"path": None, "preview": None}, files.get(name)) for name, row in table.items()}


def test_ranges_give_the_same_indices_and_keys_whatever_goes_wrong(cloud, plan, slides, tmp_path, monkeypatch):
    monkeypatch.setattr(partial, "BLOCK_BYTES", 4096)
    root = cloud.upload(slides, cloud.bucket())
    expected = outcome(plan("tile", tmp_path / "local", slides))
    assert sum(row["status"] == "ok" for row, _ in expected.values()) == 6

    cloud.faults(*FAULTS, share=0.2)
    run = plan("tile", f"{cloud.bucket()}/store", root, execute=False)
    cloud.requests.clear()  # On S3, planning has read each slide for its checksum.
    execute(run)
    assert outcome(run) == expected
    assert set(cloud.injected) == set(FAULTS)
    for name in ("sound.svs", "no scale.svs", "raw.tif"):
        assert 0 < cloud.downloaded(f"{root}/{name}") < (slides / name).stat().st_size * 0.9

    cloud.reset()
    cloud.lists_checksums = False
    plan("tile", tmp_path / "local", root, execute=False)
    assert cloud.downloaded() == (sum(path.stat().st_size for path in slides.iterdir()) if "s3:" in root else 0)
    cloud.requests.clear()
    for sources in ([root], [f"{root}/{path.name}" for path in slides.iterdir()]):
        again = plan("tile", tmp_path / "local", *sources, execute=False)
        assert len(tile_index.stored(again, again.plan.slides)) == 6
    assert not cloud.downloaded()
    assert not [path for path in scratch_folder().rglob("*") if path.suffix in (".svs", ".tif", ".scn")]


def test_real_slides_are_found_and_tiled_as_on_disk(gcs, plan, shared, tmp_path):
    names = "breast-lobular-40x.svs", "dicom_ybr_full", "dicom_wsi2dcm"
    folder, root = shared / "data/slides", gcs.bucket()
    remote = plan("tile", tmp_path / "remote", *(gcs.upload(folder / name, f"{root}/{name}") for name in names))
    local = plan("tile", tmp_path / "local", *(folder / name for name in names))
    assert repr(outcome(remote)).replace(root, str(folder)) == repr(outcome(local))
    assert [slide.content for slide in remote.plan.slides] == [slide.content for slide in local.plan.slides]
    assert gcs.downloaded(f"{root}/{names[0]}") < (folder / names[0]).stat().st_size / 20


@pytest.mark.parametrize("setting", ["cohort.regions", "cohort.masks"])
def test_annotations_in_a_bucket_count_and_the_estimate_tells_the_download(gcs, plan, slides, tmp_path, setting):
    uri = gcs.upload(slides / "sound.svs", f"{(root := gcs.bucket())}/a.svs")
    square = {"type": "Polygon", "coordinates": [[[896, 896], [1792, 896], [1792, 1792], [896, 1792], [896, 896]]]}
    gcs.put(f"{root}/regions/a.geojson", json.dumps({"type": "Feature", "geometry": square}).encode())
    encoders = ["resnet18@5x", "resnet18@20x"]
    run = plan("embed", tmp_path, uri, pairs=[f"{setting}={root}/regions"], encoders=encoders, execute=False)
    run_stages(run, "tile")
    [tiled] = tile_index.stored(run, run.plan.slides)
    assert tiled.corners().tolist() == [[896, 896]]
    both = estimate(run, [tiled])
    assert both["download_gb"] == (slides / "sound.svs").stat().st_size / 1e9
    run.plan.encoders = encoders[:1]
    assert both["disk_gb"] == pytest.approx(17 * estimate(run, [tiled])["disk_gb"])


def test_a_prefix_is_searched_as_a_folder_is(cloud, tmp_path):
    names = (
        "a.mrxs",
        "a/Data0000.dat",
        "b.jpg",
        "é #1/c.SVS",
        "._d.svs",
        "cdnet-store/e.svs",
        "f/.cdnet-store",
        "f/g.svs",
    )
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "b.vms").write_text("ImageFile=b.jpg\n")
    root = cloud.upload(tmp_path, f"{cloud.bucket()}/slides")
    cloud.put(f"{root}-old/h.svs", b"1")
    cloud.put(f"{root}/folder.svs/", b"")

    def found(top, name):
        slides = inventory.find([f"{top}/{name}"], StorageSettings())
        return [(slide.slide_id, [file.removeprefix(str(top)) for file in slide.files]) for slide in slides]

    assert [name for name, _ in found(root, "")] == ["a", "b", "c"]
    for name in ("", "a.mrxs", "b.vms", "f", "é #1/../a.mrxs"):
        assert found(root, name) == found(tmp_path, name)
    with pytest.raises(Refusal, match=f"no file or folder at {root}/absent"):
        found(root, "absent")

    copy = local_slide(f"{root}/a.mrxs")
    assert sorted(path.read_text() for path in copy.parent.rglob("*.*")) == ["a.mrxs", "a/Data0000.dat"]
    assert local_slide(f"{root}/é #1/c.SVS").read_text() == "é #1/c.SVS"
    with pytest.raises(Refusal, match="is a folder"):
        local_slide(root)


def test_a_slide_that_is_replaced_after_planning_fails_and_is_not_stored(cloud, plan, slides, tmp_path):
    uri = cloud.upload(slides / "sound.svs", f"{cloud.bucket()}/a.svs")
    run = plan("tile", tmp_path, uri, execute=False)
    cloud.upload(slides / "damaged.svs", uri)
    run_stages(run, "tile")
    assert run.failures() == {"a": CHANGED}
    assert not tile_index.stored(run, run.plan.slides)
    assert [copy.path for group in SlideCache(StorageSettings()).as_they_arrive(run.plan.slides) for copy in group] == [
        None
    ]


@pytest.mark.filterwarnings("ignore:Requests to")
def test_an_outage_stops_the_step_and_fails_no_slide(gcs, plan, slides, tmp_path):
    run = plan("tile", tmp_path, gcs.upload(slides / "sound.svs", f"{gcs.bucket()}/a.svs"), execute=False)
    gcs.faults("503", only="download")
    with pytest.raises(BucketError, match="503"):
        ranged.index_remote(run.plan.slides[0], None, None, SlideCache(StorageSettings()))
    with pytest.raises(BucketError, match="503"):
        list(SlideCache(StorageSettings()).as_they_arrive(run.plan.slides))


def test_the_cache_fetches_ahead_within_its_bound_and_leaves_nothing(gcs, plan, tmp_path, monkeypatch):
    root, sizes = gcs.bucket(), [400, 300, 300, 2000, 900, 100, 100, 500]
    for number, size in enumerate(sizes):
        gcs.put(f"{root}/{number}.ndpi", bytes([number]) * size)
    slides = plan("tile", tmp_path, root, execute=False).plan.slides
    download, arrived = RemoteStorage.download, threading.Semaphore(0)
    monkeypatch.setattr(RemoteStorage, "download", lambda *arguments: (download(*arguments), arrived.release()))

    def held():
        return [int(path.stem) for path in scratch_folder().glob("*/*.ndpi")]

    cache, seen = SlideCache(StorageSettings(slide_cache_gb=1e-6)), []
    for copy in (copy for group in cache.as_they_arrive(slides) for copy in group):
        if not seen:
            assert all(arrived.acquire(timeout=60) for _ in range(3))
            assert sorted(held()) == [0, 1, 2]
        assert (now := held()) == [3] or sum(sizes[number] for number in now) <= 1000
        assert Path(copy.path).read_bytes() == bytes([copy.number]) * slides[copy.number].size
        seen.append(copy.number)
        cache.release(copy.folder)
    assert seen == list(range(len(sizes)))

    def ends_after_the_close(storage, info, path, closed):
        if path.stem != "0":
            arrived.release()
            closed.wait(60)
            time.sleep(0.1)
        download(storage, info, path)

    arrived = threading.Semaphore(0)
    monkeypatch.setattr(RemoteStorage, "download", ends_after_the_close)
    groups = SlideCache(StorageSettings(slide_cache_gb=1e-6)).as_they_arrive(slides)
    next(groups)
    assert arrived.acquire(timeout=60)
    groups.close()
    assert not held()


def test_a_long_download_counts_as_progress(gcs, plan, tmp_path, monkeypatch):
    gcs.put(f"{(root := gcs.bucket())}/a.ndpi", b"slide")
    slides = plan("tile", tmp_path, root, execute=False).plan.slides
    download, waited = RemoteStorage.download, threading.Event()
    monkeypatch.setattr(RemoteStorage, "download", lambda *arguments: waited.wait(10) and download(*arguments))
    monkeypatch.setattr(slide_cache, "_WAIT_SECONDS", 0.01)
    groups = SlideCache(StorageSettings()).as_they_arrive(slides, on_wait=waited.set)
    assert [Path(copy.path).read_bytes() for group in groups for copy in group] == [b"slide"]


def test_slides_that_arrive_one_by_one_share_their_decoders(gcs, plan, tmp_path, monkeypatch):
    (tmp_path / "slides").mkdir()
    for number in range(4):
        write_slide(tmp_path / f"slides/{number}.svs", paint(glass(1792, 896), number, 0, 896, 896))
    save_encoder(untrained("vit@5x"), tmp_path / "encoder")
    root, pairs = gcs.upload(tmp_path / "slides", gcs.bucket()), ["storage.slide_cache_gb=1e-6"]
    plan("tile", tmp_path / "store", root)
    started, start = [], Workers._start
    monkeypatch.setattr(Workers, "_start", lambda workers: started.append(1) or start(workers))
    run = plan("embed", tmp_path / "store", root, pairs=pairs, encoders=[str(tmp_path / "encoder")])
    assert (run.result()["work"]["embed"]["computed"], len(started)) == (4, 1)


def test_a_gdc_manifest_resolves_to_the_public_bucket_or_to_a_download(gcs, plan, tmp_path):
    files = {f"id{n}/TCGA-05-000{n}-01Z-00-DX1.UUID.svs": bytes([n]) * 10 for n in range(4)} | {"x/notes.xml": b"1"}
    lines = ["\t".join([*name.split("/"), hashlib.md5(data).hexdigest(), "10"]) for name, data in files.items()]
    (manifest := tmp_path / "gdc_manifest.txt").write_text("\n".join(["id\tfilename\tmd5\tsize", *lines]))
    sound, short, other, _absent, _ = files
    gcs.bucket(TCGA_BUCKET.removeprefix("gs://"))
    held = {sound: files[sound], short: b"1", other: b"0123456789"}
    for name, data in held.items():
        gcs.put(f"{TCGA_BUCKET}/{name}", data)

    def planned(source, *pairs):
        return plan("tile", tmp_path / "store", source, pairs=pairs, execute=False).plan.slides

    public = planned(manifest)
    assert {request.kind for request in gcs.requests} == {"stat"}
    assert (public[0].path, public[0].unreadable) == (f"{TCGA_BUCKET}/{sound}", None)
    for slide, cause in zip(public[1:], ("the manifest says 10", "MD5", "new manifest"), strict=True):
        assert cause in slide.unreadable
    assert planned(gcs.upload(manifest, f"{gcs.bucket()}/manifest.txt")) == public

    for name, data in held.items():
        (tmp_path / "gdc" / name).parent.mkdir(parents=True)
        (tmp_path / "gdc" / name).write_bytes(data)
    named, beside = (
        planned(manifest, f"storage.gdc_folder={tmp_path}/gdc"),
        planned(shutil.copy(manifest, tmp_path / "gdc")),
    )
    assert named == beside
    assert (named[0].path, named[0].content) == (f"{tmp_path}/gdc/{sound}", public[0].content)
    assert "gdc-client" in named[3].unreadable
    with pytest.raises(Refusal, match="no such folder"):
        planned(manifest, f"storage.gdc_folder={tmp_path}/typo")
    manifest.write_text("id\tfilename\tmd5\tsize\n..\ta.svs\t\t1")
    with pytest.raises(Refusal, match="no GDC id"):
        planned(manifest)
