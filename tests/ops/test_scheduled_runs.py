"""What a schedule starts: the pipeline itself, with the recurring run's parameters, on a bucket."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from cdnet.pipelines.local import run_pipeline
from cdnet.pipelines.tcga_lung import tcga_lung
from cdnet.stages.model import ModelCard
from cdnet.stages.registry import model_in_use
from cdnet.stages.run import Slide
from cdnet.store.uris import local_path
from tests.ops.commands import result
from tests.ops.kubeflow_api import IMAGE
from tests.ops.lab import FIRST, QUICK, sheet_rows
from tests.support import by_slide, computed


def test_nothing_new_then_new_slides_then_swapped_labels(api, gcs, gateway, first_lab):
    lab, first = first_lab
    root = gcs.bucket()
    store = gcs.upload(lab.store, f"{root}/store")
    pairs = [part for pair in (*QUICK, f"monitoring.pushgateway={gateway}") for part in ("--set", pair)]
    places = ("--slides", f"{root}/slides", "--labels", f"{root}/labels.csv", "--store", store)
    result(
        "schedule", "create", "nightly", "--cron", "0 2 * * *", "--image", IMAGE, "--preset", "tiny", *places, *pairs
    )
    parameters, uploaded = api.kept["recurringruns"][0]["runtime_config"]["parameters"], set()

    def night(patients, swapped=()):
        for name in {f"S{number:02}.svs" for number in range(patients)} - uploaded:
            gcs.upload(lab.slides / name, f"{root}/slides/{name}")
            uploaded.add(name)
        gcs.put(f"{root}/labels.csv", "\n".join(map(",".join, sheet_rows(range(patients), swapped))).encode())
        run_pipeline(lambda: tcga_lung(**parameters), lambda _: None)
        (run,) = result("runs", "--last", 1, "--store", store)["runs"]
        assert run["state"] == "finished"
        return run

    quiet = night(FIRST)
    assert computed(quiet) | {"report": 0} == {"tile": 0, "embed": 0, "evaluate": 0, "report": 0}
    assert quiet["promotion"]["action"] == "unchanged"

    grown = night(FIRST + 4)
    assert computed(grown) == {"tile": 4, "embed": 4, "evaluate": 1, "report": 1}
    assert (grown["promotion"]["action"], model_in_use(store)) == ("promoted", grown["model"])

    swapped = night(FIRST + 4, swapped=range(FIRST + 4))
    assert swapped["metrics"]["auc"]["value"] > 0.9
    assert (swapped["promotion"]["action"], model_in_use(store)) == ("refused", grown["model"])
    assert "28 of the 28 known labels" in swapped["promotion"]["reason"]

    held_out = set()
    for run in (first, quiet, grown, swapped):
        rows = by_slide(local_path(run["predictions"])).values()
        tested = {row["patient_id"] for row in rows if row["split"] == "test"}
        assert tested >= held_out
        held_out, learnt_from = tested, ModelCard.at(run["model"]).learnt_from
        for row in rows:
            patient = Slide(slide_id="", content="", patient=row["patient_id"])
            assert learnt_from.knows(patient) == (row["patient_id"] not in tested)

    page = urllib.request.urlopen(f"http://{gateway}/metrics").read().decode()
    pushed = {family.name: family.samples for family in text_string_to_metric_families(page)}
    assert [(s.labels["store"], s.value) for s in pushed["cdnet_promotion_refused"]] == [(store, 1)]
    assert [s.value for s in pushed["cdnet_run_interval_seconds"]] == [86_400]
    assert (
        pushed["cdnet_last_success_timestamp_seconds"][0].value > pushed["cdnet_last_start_timestamp_seconds"][0].value
    )
    stages = {s.labels["stage"] for s in pushed["cdnet_stage_duration_seconds"]}
    assert stages >= {"cohort", "tile", "pretrain", "embed", "evaluate", "report", "promote"}
