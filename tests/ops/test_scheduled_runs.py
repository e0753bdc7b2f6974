"""What a schedule starts: runs with the recurring run's parameters, on a bucket."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from cdnet.artifacts.model import ModelCard
from cdnet.graph.plan import PlannedSlide
from cdnet.pipelines.tcga_lung import tcga_lung
from cdnet.planning.prepare import prepare
from cdnet.store.uris import local_path
from tests.kfp_local import kfp_session
from tests.ops.commands import result
from tests.ops.kubeflow_api import IMAGE, request_of
from tests.ops.lab import FIRST, QUICK, judged, sheet_rows, trained
from tests.support import by_slide, computed, model_in_use


def pushed(gateway):
    page = urllib.request.urlopen(f"http://{gateway}/metrics").read().decode()
    return {family.name.removeprefix("cdnet_"): family.samples for family in text_string_to_metric_families(page)}


def test_nothing_new_then_new_slides_then_swapped_labels(api, gcs, gateway, first_lab, tmp_path):
    lab, first = first_lab
    root = gcs.bucket()
    store = gcs.upload(lab.store, f"{root}/store")
    pairs = [part for pair in (*QUICK, f"monitoring.pushgateway={gateway}") for part in ("--set", pair)]
    places = ("--slides", f"{root}/slides", "--labels", f"{root}/labels.csv", "--store", store)
    result(
        "schedule", "create", "nightly", "--cron", "0 2 * * *", "--image", IMAGE, "--preset", "tiny", *places, *pairs
    )
    (schedule,), uploaded, past = api.kept["recurringruns"], set(), {first["run"]}

    def as_tasks():
        with kfp_session(tmp_path):
            tcga_lung(**schedule["runtime_config"]["parameters"])

    def in_this_process():
        judged(trained(prepare(request_of(schedule), lambda _: None)))

    def night(start, patients, swapped=()):
        for name in {f"S{number:02}.svs" for number in range(patients)} - uploaded:
            gcs.upload(lab.slides / name, f"{root}/slides/{name}")
            uploaded.add(name)
        gcs.put(f"{root}/labels.csv", "\n".join(map(",".join, sheet_rows(range(patients), swapped))).encode())
        start()
        (run,) = [run for run in result("runs", "--store", store)["runs"] if run["run"] not in past]
        past.add(run["run"])
        assert run["state"] == "finished"
        return run

    quiet = night(in_this_process, FIRST)
    assert computed(quiet) == {"tile": 0, "embed": 0, "evaluate": 0}
    assert quiet["promotion"]["action"] == "unchanged"

    grown = night(as_tasks, FIRST + 4)
    assert computed(grown) == {"tile": 4, "embed": 4, "evaluate": 1, "report": 1}
    assert (grown["promotion"]["action"], model_in_use(store)) == ("promoted", grown["model"])
    metrics = pushed(gateway)
    assert metrics["last_success_timestamp_seconds"][0].value >= grown["last_sign"]
    assert [sample.value for sample in metrics["run_interval_seconds"]] == [86_400]
    stages = {sample.labels["stage"] for sample in metrics["stage_duration_seconds"]}
    assert stages >= {"cohort", "resolve_encoder", "tile", "embed", "evaluate", "report", "promote"}

    swapped = night(in_this_process, FIRST + 4, swapped=range(FIRST + 4))
    assert swapped["metrics"]["auc"]["value"] > 0.9
    assert (swapped["promotion"]["action"], model_in_use(store)) == ("refused", grown["model"])
    assert "28 of the 28 known labels" in swapped["promotion"]["reason"]
    assert [(sample.labels["store"], sample.value) for sample in pushed(gateway)["promotion_refused"]] == [(store, 1)]

    held_out = set()
    for run in (first, quiet, grown, swapped):
        rows = by_slide(local_path(run["predictions"])).values()
        tested = {row["patient_id"] for row in rows if row["split"] == "test"}
        assert tested >= held_out
        held_out, learnt_from = tested, ModelCard.at(run["model"]).learnt_from
        for row in rows:
            patient = PlannedSlide(slide_id="", content="", patient=row["patient_id"])
            assert learnt_from.knows(patient) == (row["patient_id"] not in tested)
