"""Warnings that a run's settings or its project's split were made for something else."""

import shlex

import numpy as np
import pytest

from cdnet.config.settings import as_yaml, load_settings
from cdnet.operations.commands import make_request
from cdnet.pipelines.submission import _as_pairs
from cdnet.planning.prepare import prepare
from tests.support import write_bags, write_sheet

IDS = [f"s{number:02}" for number in range(60)]


@pytest.fixture
def plan(tmp_path):
    """Plans an evaluation with these labels, and returns the plan and its warnings."""
    features = write_bags(
        tmp_path / "bags.parquet", {name: np.full((1, 2), number, float) for number, name in enumerate(IDS)}
    )

    def plan(positive=IDS[::2], command="evaluate", **options):
        rows = [(name, f"p-{name}", "MUT" if name in positive else "WT") for name in IDS]
        sheet = write_sheet(tmp_path / "labels.csv", [("slide_id", "patient_id", "label"), *rows])
        request = make_request(command, features=features, labels=sheet, store=tmp_path / "store", **options)
        events = []
        run = prepare(request, events.append)
        return run.plan, [event.text for event in events if event.kind == "warning"]

    return plan


@pytest.mark.parametrize("saved_for", ["dsmil", "transformer"])
def test_a_saved_file_leaves_each_classifier_its_own_recipe(tmp_path, saved_for):
    file = tmp_path / "saved.yaml"
    file.write_text(as_yaml(load_settings(pairs=[f"mil.classifier={saved_for}"])))
    auto = ["mil.classifier=auto"]
    assert load_settings(config=file, pairs=auto) == load_settings(pairs=auto)

    sent = shlex.split(_as_pairs(load_settings(config=file), "tcga-lung", file, []))
    assert load_settings(pairs=[*sent, *auto]) == load_settings(pairs=auto)


def test_dsmils_recipe_for_another_classifier_is_warned_of(plan):
    pinned = ["mil.epochs=40", "mil.lr=0.0002", "mil.weight_decay=0.05"]
    assert plan(settings=pinned)[1] == []
    assert plan(settings=["mil.classifier=auto", "mil.epochs=40"])[1] == []
    [warning] = plan(settings=[*pinned, "mil.classifier=auto"])[1]
    assert "replace the defaults of auto" in warning
    [warning] = plan(command="study", settings=pinned, vary=["mil.classifier=dsmil,transformer,mean_pooling"])[1]
    assert "replace the defaults of transformer." in warning


def test_an_inherited_split_that_is_lopsided_is_warned_of(plan):
    first, warnings = plan()
    assert warnings == []
    tested = [slide.slide_id for slide in first.slides if slide.case.side == "test"]
    positive = [tested[0], *[name for name in IDS if name not in tested][:19]]

    second, [warning] = plan(positive)
    assert "the test set has 1 of the 20 patients whose label is MUT, where its share is 4" in warning
    assert second.warnings == [warning]
    assert plan(positive, project="own")[1] == []
