"""Whatever changes an output changes its key, and nothing else does. Every setting is classed here, and tried."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cdnet.config.settings import Settings, flatten, load_settings
from cdnet.executors import local
from cdnet.executors.local import execute
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.store.outputs import Store
from tests.faults.injection import AtNextWrite, kill
from tests.faults.lab import PAIRS

STAGES = ("tile", "pack", "encoder", "embed", "evaluate", "report", "predict", "heatmap")

# Another value for each setting, under the first stage whose key it changes in the lab. After a comma is what
# that value needs.
CHANGES = {
    "tile": """
        tiling.mpp=0.45 tiling.min_tissue=0.3 tiling.max_ink=0.1 tiling.coloured_ink=false cohort.regions={regions}
        cohort.masks={regions}
    """,
    "pack": """
        pretrain.tiles_per_slide=1 pretrain.pack_quality=80 split.test_fraction=0.5 tiling.apply_icc=true
        split.by=site,cohort.site_column=clinic split.seed=1 split.outer_folds=2 cohort.split_column=side
    """,
    "encoder": """
        pretrain.encoder=cdnet pretrain.size=small pretrain.epochs=50 pretrain.max_steps=3
        pretrain.batch_size=3 pretrain.seed=1 pretrain.views=dino pretrain.input_scaling=unit
        pretrain.colour_strength=0.5 pretrain.view_px=64 pretrain.learning_rate=0.001 pretrain.final_learning_rate=0
        pretrain.warmup_fraction=0.5 pretrain.weight_decay=0.1 pretrain.final_weight_decay=0.1
        pretrain.teacher_momentum=0.9 pretrain.teacher_temperature=0.01 pretrain.student_temperature=0.2
        pretrain.centre_momentum=0.5 pretrain.clip_norm=1 pretrain.drop_path=0.2 pretrain.prototypes=64
        pretrain.head_width=64 pretrain.bottleneck_width=16 pretrain.simclr_learning_rate=0.01
        pretrain.simclr_weight_decay=0.1 pretrain.simclr_temperature=0.2 pretrain.warm_start={regions}
    """,
    "embed": "tiling.min_focus=0.05",
    "evaluate": """
        cohort.label_column=grade cohort.patient_column=donor cohort.site_column=clinic
        cohort.patient_pattern=.+
        mil.classifier=gated_attention mil.epochs=3 mil.lr=0.01 mil.weight_decay=0.1 mil.decay_attention=true
        mil.folds=3 mil.seeds=2 mil.seed=1 mil.site_folds=2 mil.positive_class=dark
        mil.outputs=one,mil.positive_class=dark mil.bag=patient mil.keep_best_epoch=false mil.batch_size=2
        mil.sub_bag=1 mil.whiten=true mil.train_fraction=0.9 mil.balance_classes=false
        cohort.covariates=clinic cohort.subgroups=clinic cohort.missing_labels=none
    """,
    "report": "cohort.keep_frozen=true",
    "predict": "predict.min_tiles=5 predict.false_alarms=0.1 predict.max_disagreement=0.9",
    "heatmap": "predict.top_tiles=1",
    None: """
        cohort.max_failed_fraction=0.5 split.allow_pretraining_overlap=true split.allow_patient_overlap=true
        reading.workers=2 reading.timeout_seconds=200 reading.reader=cpu storage.slide_cache_gb=1
        storage.gdc_folder={regions} pretrain.checkpoint_seconds=100 pretrain.micro_batch_size=4 pretrain.processes=1
        pretrain.warm_start_rate=0.5 predict.report=false predict.heatmaps=false predict.out={out}
        retrain.encoder=on_change
        retrain.growth=1 retrain.promote=false retrain.margin=0.5 retrain.min_patients=2 retrain.max_label_changes=1
        monitoring.pushgateway={gateway} monitoring.every_hours=1 cohort.edits=false
    """,
}
OF_OTHER_QUESTIONS = {
    *("task.kind", "task.order", "task.sensitivity", "task.specificity", "cohort.time_column", "cohort.event_column"),
    *("cohort.event_values", "cohort.merge_labels", "cohort.drop_labels", "cohort.filters"),
}
"""These change the labels or what is asked of them, so they need sheets of their own: tests/tasks tries their keys."""
OF_PUBLISHED_ENCODERS = {"tiling.patch_px", "tiling.overlap"}
"""The lab pre-trains its encoder, so tests/flows/test_embedding.py tries their keys."""
PAIR = {pair.partition("=")[0]: pair for pairs in CHANGES.values() for pair in pairs.split()}
STAGE = {pair.partition("=")[0]: stage for stage, pairs in CHANGES.items() for pair in pairs.split()}


class Missed(Exception):
    pass


class Gateway(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def pairs(lab, tmp_path):
    """Gives the pairs that change these settings, and the lab what they name."""
    (regions := tmp_path / "regions").mkdir()
    corners = [[0, 0], [896, 0], [896, 896], [0, 896], [0, 0]]
    outline = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [corners]}}
    (regions / "S0.geojson").write_text(json.dumps(outline))
    with HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        places = {"regions": regions, "out": lab.out, "gateway": f"127.0.0.1:{server.server_port}"}
        yield lambda names: [pair.format(**places) for name in names for pair in PAIR[name].split(",")]
        server.shutdown()


@pytest.fixture
def first_miss(lab, monkeypatch):
    """The first stage that finds nothing in the lab's store under these pairs."""

    def attempt(store, stage, key, begin=Store.attempt):
        if stage in STAGES:
            raise Missed(stage)
        return begin(store, stage, key)

    def first_miss(pairs):
        shutil.rmtree(lab.out, ignore_errors=True)
        store, chosen = str(lab.store), load_settings("tiny", pairs=[*PAIRS, *pairs])
        try:
            execute(prepare(Request("run", store, chosen, [str(lab.slides)], str(lab.sheet)), lambda _: None))
            request = Request("predict", store, chosen, [str(lab.new)], model=lab.results["run"]["model"])
            local.execute(prepare(request, lambda _: None))
        except Missed as missed:
            return str(missed)
        return None

    monkeypatch.setattr(Store, "attempt", attempt)
    return first_miss


def test_every_setting_is_classed():
    """If this fails for a new setting, add it to CHANGES."""
    assert sorted({*STAGE, *OF_OTHER_QUESTIONS, *OF_PUBLISHED_ENCODERS}) == sorted(
        dict(flatten(Settings().model_dump()))
    )


def test_each_setting_changes_the_key_of_its_stage_and_none_before(pairs, first_miss):
    before = dict(flatten(load_settings("tiny", pairs=PAIRS).model_dump()))
    for name in STAGE:
        assert dict(flatten(load_settings("tiny", pairs=[*PAIRS, *pairs([name])]).model_dump()))[name] != before[name]
    assert {name: first_miss(pairs([name])) for name in STAGE} == STAGE


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(names=st.lists(st.sampled_from([n for n in STAGE if STAGE[n] not in STAGES[:3]]), min_size=2, unique=True))
def test_no_settings_cancel_each_other(pairs, first_miss, names):
    first = min((STAGE[name] for name in names), key=[*STAGES, None].index)
    assert first_miss(pairs(names)) == (None if first == "heatmap" and "predict.heatmaps" in names else first)


def digests(lab, stage):
    manifests = {file.parent.name: json.loads(file.read_text()) for file in lab.store.glob(f"{stage}/*/manifest-*")}
    # One holds the speed of training. The other names patients as that run's sheet did, and is read with the new one.
    free = dict.fromkeys(("health.parquet", "lineage.json"))
    return {key: (found["digests"] | free, found["facts"]) for key, found in manifests.items()}


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "report"])
def test_the_settings_that_are_not_in_a_key_do_not_change_its_output(lab, pairs, stage, tmp_path):
    """Other readers, micro-batches and processes round differently: tests/slides and tests/pretrain bound that."""
    before, later = digests(lab, stage), [*STAGES[STAGES.index(stage) + 1 :], None]
    cannot = {"pretrain.warm_start", "predict.heatmaps"}
    lab.pairs = pairs(name for name in STAGE if STAGE[name] in later and name not in cannot)
    for folder in (lab.out, lab.store / stage, *([lab.store / "encoder"] if stage == "pack" else [])):
        shutil.rmtree(folder)
    command = lab.predict if stage in ("predict", "heatmap") else lab.run
    result_file = f"{'pretrain' if stage == 'encoder' else stage}-0.json"
    ended = command(AtNextWrite(lab.store, ("os.link",), kill, tmp_path / "injected", result_file))
    assert ended.killed, ended.stderr
    both = before.keys() & (after := digests(lab, stage))
    assert both and {key: after[key] for key in both} == {key: before[key] for key in both}
