"""Which project a run is in when the user names none."""

import shutil

import numpy as np
import pytest

from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.operations.cohort_check import check_cohort
from cdnet.planning import projects
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from tests.support import write_bags, write_sheet

FIRST = "by-patient-test-0.2-seed-0"
SECOND = f"{FIRST}-cohort-2"
HEADER = ("slide_id", "patient_id", "label", "split")


def cohort(organ, size=20, person=None):
    return [(f"{organ}{n}", f"{person or organ}-{n}", ("normal", "tumour")[n % 2]) for n in range(size)]


@pytest.fixture
def lab(tmp_path):
    class Lab:
        said = ""

        def request(self, goal, table, store="store", **inputs):
            sheet = write_sheet(tmp_path / "l.csv", [HEADER[: len(table[0])], *table])
            return Request(goal, str(tmp_path / store), load_settings("tiny"), **{"labels": str(sheet)} | inputs)

        def plan(self, table, goal="run", **inputs):
            """Planning reads no pixels, so any bytes are a slide."""
            if "features" not in inputs:
                inputs["slides"] = [str(tmp_path / f"{name}.svs") for name, *_ in table]
                for name, *_ in table:
                    (tmp_path / f"{name}.svs").write_text(name)
            events = []
            plan = prepare(self.request(goal, table, **inputs), events.append).plan
            self.said = " ".join(event.text for event in events)
            return plan

    return Lab()


def held_out(plan):
    return {slide.case.patient for slide in plan.slides if slide.case.side == "test"}


def test_each_cohort_has_a_project_that_it_keeps_as_it_changes(lab):
    lung = lab.plan(cohort("lung"))
    assert (lung.project, "start a new project" in lab.said) == (FIRST, False)
    skin = lab.plan(cohort("skin"))
    assert (skin.project, "start a new project" in lab.said) == (SECOND, True)
    assert held_out(skin) == held_out(lab.plan(cohort("skin"), store="empty"))
    assert lab.plan(cohort("lung", 60)[3:]).project == FIRST
    assert lab.plan(cohort("skin", 18)).project == SECOND
    assert check_cohort(lab.request("run", cohort("skin")), print)["project"] == SECOND

    unlabelled = lab.plan(cohort("skin"), "pretrain", labels=None)
    assert [slide.pretrains for slide in unlabelled.slides] == [slide.pretrains for slide in skin.slides]
    pooled = lab.plan(cohort("lung", 60) + cohort("skin", 4))
    assert pooled.project == FIRST
    assert held_out(lung) | (held_out(skin) & {f"skin-{n}" for n in range(4)}) <= held_out(pooled)


@pytest.mark.parametrize("shared", [1, 10, 15])
def test_a_cohort_that_shares_some_slides_is_asked_for_its_project(lab, shared):
    lab.plan(cohort("lung"))
    mixed = cohort("lung", shared) + cohort("skin")
    with pytest.raises(Refusal, match=rf"{shared} in {FIRST} \(which has 20\).*--project {SECOND}"):
        lab.plan(mixed)
    assert lab.plan(mixed, project=SECOND).project == SECOND
    assert [lab.plan(table).project for table in (cohort("lung"), mixed)] == [FIRST, SECOND]


def test_reused_ids_do_not_make_one_shared_slide_the_same_cohort(lab):
    lab.plan(lung := cohort("lung", person="P"))
    with pytest.raises(Refusal, match="already in a project: 1 in"):
        lab.plan(lung[:1] + cohort("skin", person="P")[1:])


@pytest.mark.parametrize("lung", [10, 20, 60])
def test_cohorts_that_were_pooled_return_to_their_own_projects(lab, lung):
    cohorts = [cohort("lung", lung), cohort("skin")]
    assert [lab.plan(table).project for table in cohorts] == [FIRST, SECOND]
    pooled = cohorts[0] + cohorts[1]
    with pytest.raises(Refusal, match="--project"):
        lab.plan(pooled)
    lab.plan(pooled, project=f"{FIRST}-cohort-3")
    assert [lab.plan(table).project for table in (*cohorts, pooled)] == [FIRST, SECOND, f"{FIRST}-cohort-3"]


def test_a_changed_cohort_that_fits_two_projects_is_asked_for_its_project(lab):
    lab.plan(cohort("lung"))
    lab.plan(cohort("lung") + cohort("skin"), project=SECOND)
    with pytest.raises(Refusal, match=f"20 in {FIRST}.*20 in {SECOND}"):
        lab.plan(cohort("lung", 22))


def test_new_labels_that_the_kept_split_cannot_test_ask_for_a_new_project(lab):
    tested = held_out(lab.plan(cohort("lung")))
    relabelled = [
        (slide, patient, "normal" if patient in tested else label) for slide, patient, label in cohort("lung")
    ]
    with pytest.raises(Refusal, match=r"0 for testing.*keep their split.*--project"):
        lab.plan(relabelled)
    assert held_out(lab.plan(relabelled, project="relabelled")) != tested


def test_removing_one_project_hides_no_other(lab, tmp_path):
    *_, last = (lab.plan(cohort(organ)) for organ in ("lung", "skin", "liver"))
    shutil.rmtree(tmp_path / "store/projects" / FIRST)
    unlabelled = lab.plan(cohort("liver"), "pretrain", labels=None)
    assert [slide.pretrains for slide in unlabelled.slides] == [slide.pretrains for slide in last.slides]
    assert lab.plan(cohort("liver")).project == last.project


def test_reused_ids_keep_their_split_and_share_no_model(lab):
    lab.plan(cohort("lung", 10, "P"))
    grown = lab.plan(cohort("lung", 30, "P"))
    skin = lab.plan(cohort("skin", 30, "P"))
    assert (skin.project, held_out(skin)) == (SECOND, held_out(grown))
    assert "The ids of 30 patients are known" in lab.said


def test_sheets_with_their_own_splits_may_reuse_ids(lab):
    def with_split(organ, tested):
        return [(*row, "test" if n in tested else "train") for n, row in enumerate(cohort(organ, 10, "P"))]

    assert lab.plan(with_split("lung", (0, 1))).project == "by-sheet"
    assert held_out(lab.plan(with_split("skin", (2, 3)))) == {"P-2", "P-3"}
    with pytest.raises(Refusal, match="would move to another split"):
        lab.plan(with_split("lung", (2, 3)))


def test_features_made_elsewhere_join_the_project_of_their_patients(lab, tmp_path):
    lab.plan(cohort("lung"))
    lab.plan(table := cohort("skin"))
    features = write_bags(tmp_path / "f.parquet", {row[0]: np.full((1, 2), n) for n, row in enumerate(table)})
    assert lab.plan(table, "evaluate", features=str(features)).project == SECOND


def test_two_cohorts_that_begin_at_once_get_a_project_each(lab, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        assert lab.plan(cohort("skin")).project == FIRST
        return projects.Project.add(*arguments)

    monkeypatch.setattr(projects.Project, "add", overtaken)
    assert lab.plan(cohort("lung")).project == SECOND
