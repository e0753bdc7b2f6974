"""A slide, a label or a setting changes. The rerun redoes just what that touches, and ends as a first run would."""

import os
import random
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from cdnet.store import fingerprints
from tests.faults.damage import DAMAGE
from tests.faults.injection import AtNextWrite
from tests.faults.lab import SHEET, draw
from tests.support import by_slide, computed, rows, write_sheet


def slide_of(lab, split):
    return next(row["slide_id"] for row in rows(lab.results["run"]["predictions"]) if row["split"] == split)


def from_nothing(lab):
    """The outcome of the same commands with nothing cached. The project keeps its split."""
    for folder in lab.store.iterdir():
        if folder.name != "projects":
            shutil.rmtree(folder)
    lab.all_commands()
    return lab.outcome()


@dataclass
class Forge:
    """Writes another picture over a slide, and leaves its inode, size and modification time."""

    slide: Path

    def __post_init__(self):
        draw(other := self.slide.parent.with_name("other.svs"), seed=int(self.slide.stem[1:]) + 100)
        size = max(file.stat().st_size for file in (self.slide, other))
        for file in (self.slide, other):
            os.truncate(file, size)
        self.data = other.read_bytes()

    def __call__(self):
        before = self.slide.stat()
        self.slide.write_bytes(self.data)
        os.utime(self.slide, ns=(before.st_atime_ns, before.st_mtime_ns))


def remember_all():
    """As for large slides that have not been written lately."""
    fingerprints._WORTH_REMEMBERING_BYTES, fingerprints._CLOCK_TICK_NS = 0, -1


def tile(lab):
    return lab.cdnet("tile", "--slides", lab.slides, *lab.options, fault=remember_all).result


def test_a_test_slide_replaced_in_place_is_redone_alone_though_its_size_and_time_stay(lab):
    forge = Forge(lab.slides / f"{slide_of(lab, 'test')}.svs")
    tile(lab)
    forge()
    work = computed(lab.run(remember_all).result)
    assert work == {"tile": 1, "pack": 0, "pretrain": 0, "embed": 1, "evaluate": 1, "report": 1}


@pytest.mark.slow
def test_a_training_slide_replaced_in_place_means_another_encoder(lab, undisturbed):
    Forge(lab.slides / f"{slide_of(lab, 'train')}.svs")()
    work = lab.all_commands()
    assert [work[stage] for stage in ("tile", "pack", "pretrain", "embed", "evaluate")] == [1, 1, 1, 8, 1]
    assert undisturbed.outcome["encoder"] != (outcome := lab.outcome())["encoder"]
    assert outcome == from_nothing(lab)


@pytest.mark.parametrize(
    ("stage", "after"), [("embed", "pretrain-0.json"), pytest.param("pack", "survey-0.json", marks=pytest.mark.slow)]
)
def test_a_slide_replaced_while_it_is_read_is_not_stored_under_its_old_content(
    lab, undisturbed, stage, after, tmp_path
):
    slide = lab.slides / f"{slide_of(lab, 'train')}.svs"
    forge, original = Forge(slide), slide.read_bytes()
    for folder in {"embed": ["embed"], "pack": ["pack", "encoder"]}[stage]:
        shutil.rmtree(lab.store / folder)
    ended = lab.run(AtNextWrite(lab.store, ("os.link",), forge, tmp_path / "injected", after))
    assert by_slide(ended.result["slides"])[slide.stem]["reason"] == "the file changed during the run"
    slide.write_bytes(original)
    work = computed(lab.run().result)
    assert (work["tile"], work[stage]) == (0, 1)
    assert lab.outcome()["features"] == undisturbed.outcome["features"]


def test_slides_that_only_change_their_owner_or_mode_during_a_run_are_the_same(lab, undisturbed, tmp_path):
    """Kubernetes does that to a volume whenever a pod with an `fsGroup` mounts it."""
    shutil.rmtree(Path(lab.results["run"]["features"][0]).parent)
    chmod = partial(os.chmod, lab.slides / "S0.svs", 0o660)
    assert lab.run(AtNextWrite(lab.store, ("os.link",), chmod, tmp_path / "injected", "survey-0.json")).result
    assert lab.outcome() == undisturbed.outcome


def test_regions_that_are_edited_during_a_run_are_not_stored_under_their_old_content(lab, tmp_path):
    def outline(left):
        corners = [[left, 0], [left + 896, 0], [left + 896, 896], [left, 896], [left, 0]]
        return f'{{"type": "Feature", "geometry": {{"type": "Polygon", "coordinates": [{corners}]}}}}'

    (file := tmp_path / "S0.geojson").write_text(outline(0))
    given = "tile", "--slides", lab.slides, *lab.options, f"--set=cohort.regions={tmp_path}"
    edit = AtNextWrite(lab.store, ("os.link",), partial(file.write_text, outline(896)), tmp_path / "injected")
    assert "changed during the run" in by_slide(lab.cdnet(*given, fault=edit).result["slides"])["S0"]["reason"]
    file.write_text(outline(0))
    assert by_slide(lab.cdnet(*given).result["slides"])["S0"]["n_tiles"] == 1


def test_damaged_fingerprints_are_taken_again(lab):
    assert computed(tile(lab)) == {"tile": 0}
    remembered = {file: file.read_bytes() for file in sorted(lab.store.glob("fingerprints/*"))}
    assert remembered
    for damage in DAMAGE:
        for file in remembered:
            damage(file, random.Random(file.name))
        assert computed(tile(lab)) == {"tile": 0}
        assert {file: file.read_bytes() for file in lab.store.glob("fingerprints/*")} == remembered


def test_an_edited_label_trains_the_classifier_again_and_nothing_before_it(lab, undisturbed):
    name = slide_of(lab, "train")
    write_sheet(lab.sheet, [(*row[:2], row[3], *row[3:]) if name in row else row for row in SHEET])
    assert lab.all_commands() == {"evaluate": 1, "report": 1, "predict predict": 1, "predict heatmap": 1}
    assert undisturbed.outcome["model"] != (outcome := lab.outcome())["model"]
    assert lab.results["run"]["promotion"]["action"] == "refused"
    assert outcome == from_nothing(lab)


@pytest.mark.parametrize(
    ("pair", "redone"),
    [
        ("mil.seed=1", {"evaluate": 1}),
        pytest.param("tiling.max_ink=0.1", {"tile": 8, "evaluate": 1}, marks=pytest.mark.slow),
        pytest.param("pretrain.seed=1", {"pretrain": 1, "embed": 8, "evaluate": 1}, marks=pytest.mark.slow),
        pytest.param(
            "pretrain.pack_quality=80", {"pack": 6, "pretrain": 1, "embed": 8, "evaluate": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_one_setting_is_changed_and_changed_back(lab, undisturbed, pair, redone):
    lab.pairs = (pair,)
    assert {stage: n for stage, n in computed(lab.run().result).items() if n} == redone | {"report": 1}
    lab.pairs = ()
    assert lab.all_commands() == {}
    assert lab.outcome() == undisturbed.outcome
