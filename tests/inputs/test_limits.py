"""Input just within a limit works, and just beyond it is refused by name, at every entry point."""

import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import simplejpeg

from cdnet.cohort import cells
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.mil import bags
from cdnet.operations import cohort_check
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.slides import discover
from cdnet.slides.slide import MAX_SIDE
from tests.cohort.test_exchange import write_h5
from tests.slides.drawing import index, read, texture
from tests.support import write_bags, write_sheet

MOST = 12


def write_vast(path, width, height, tile=512):
    """Every stored tile is the same bytes of the file."""
    jpeg = simplejpeg.encode_jpeg(texture(512, 512))
    text = b"Aperio Image Library\r\n|AppMag = 40|MPP = 0.25\0"
    count = -(-width // tile) * -(-height // tile)
    values = [jpeg, text, np.full(count, 8, "<u4").tobytes(), np.full(count, len(jpeg), "<u4").tobytes()]
    _, text_at, offsets_at, lengths_at, end = np.cumsum([8, *map(len, values)]).tolist()
    numbers = {256: width, 257: height, 258: 8, 259: 7, 262: 6, 277: 3, 284: 1, 322: tile, 323: tile}
    fields = [(tag, 4, 1, value) for tag, value in numbers.items()]
    fields += [(270, 2, len(text), text_at), (324, 4, count, offsets_at), (325, 4, count, lengths_at)]
    directory = [struct.pack("<H", len(fields)), *(struct.pack("<HHII", *field) for field in sorted(fields)), bytes(4)]
    path.write_bytes(b"".join([b"II*\0", struct.pack("<I", end), *values, *directory]))
    return path


def test_the_largest_slide_is_tiled_and_read_in_little_memory(tmp_path):
    code = """if True:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        import numpy as np
        from cdnet.slides import jobs, slide, detection, tiles
        rules = detection.Rules(0.15, 0.02, True)
        found = detection.index_slide(jobs.IndexJob(sys.argv[1], None, None), "auto", 1, rules)
        reader = tiles.TileReader(slide.Slide(sys.argv[1], lazy=True), found.size)
        reader.read(*found.xy[-1].tolist(), pixels := np.zeros(tiles.TILE_SHAPE, np.uint8))
        print(len(found.xy), round(pixels[..., 1].mean(), -1))
    """
    path = write_vast(tmp_path / "a.svs", MAX_SIDE, MAX_SIDE)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
    said = subprocess.check_output([sys.executable, "-c", code, path], text=True, env=os.environ | threads)
    assert said.split() == [str(279**2), "150.0"]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((MAX_SIDE + 1, 2000), "500,001 by 2,000 px is above the limit of 500,000"),
        ((2000, MAX_SIDE + 1), "2,000 by 500,001 px is above the limit of 500,000"),
        ((90_000, 90_000, 65_536), "px in a stored tile is above the limit"),
    ],
)
def test_a_larger_slide_is_refused(tmp_path, shape, message):
    path = write_vast(tmp_path / "a.svs", *shape)
    assert message in index(path).reason
    with pytest.raises(Refusal, match=rf"a\.svs: too large.*{message}"):
        read(path, [(0, 0)])


def entry_points(folder, size):
    """Each way of naming a cohort of this size."""
    names = [f"s{n}" for n in range(size)]
    bags = {name: np.full((1, 2), n, "f4") for n, name in enumerate(names)}
    for name in names:
        (folder / name).mkdir(parents=True)
        (folder / name / f"{name}.svs").write_text(name)
        write_h5(folder / "h5" / f"{name}.h5", features=bags[name])

    def sheet(name, some):
        return str(write_sheet(folder / name, [("slide", "label"), *((s, int(s[1:]) % 2) for s in some)]))

    listed = [("id", "filename", "md5", "size"), *((name, f"{name}.svs", "", len(name)) for name in names)]
    return {
        "folder": {"slides": [str(folder)]},
        "files": {"slides": [str(folder / name) for name in names]},
        "manifest": {"slides": [str(write_sheet(folder / "m.csv", listed))]},
        "parquet": {"features": str(write_bags(folder / "f.parquet", bags))},
        "hdf5": {"features": str(folder / "h5")},
        "sheet": {"labels": [sheet("all.csv", names)]},
        "sheets": {"labels": [sheet("a.csv", names[:5]), sheet("b.csv", names[5:])]},
    }


def test_the_size_of_a_cohort_is_limited_at_every_entry_point(tmp_path, monkeypatch):
    for module in (discover, bags, cohort_check):
        monkeypatch.setattr(module, "MAX_SLIDES", MOST)
    monkeypatch.setattr(cells, "MAX_ROWS", MOST)

    def size(inputs):
        request = Request("evaluate" if "features" in inputs else "tile", str(tmp_path), load_settings(), **inputs)
        if "labels" in inputs:
            return len(cohort_check.check_cohort(request, print)["cohort"])
        return len(prepare(request, print, dry=True).plan.slides)

    for entry_point, inputs in entry_points(tmp_path / "within", MOST).items():
        assert size(inputs) == MOST, entry_point
    for inputs in entry_points(tmp_path / "beyond", MOST + 1).values():
        with pytest.raises(Refusal, match=f"the limit of {MOST}"):
            size(inputs)
