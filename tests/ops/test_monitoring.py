import json
import re
import socket
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.graph import monitor
from cdnet.graph.children import pretraining_runs
from cdnet.graph.plan import StudyDesign
from tests.ops.commands import result
from tests.ops.lab import FIRST, Lab, sheet_rows
from tests.servers import free_ports, program, serving, wait_for

MANIFESTS = Path(__file__).parents[2] / "manifests" / "monitoring"
RULES = yaml.safe_load((MANIFESTS / "alerts.yaml").read_text())["spec"]


@pytest.fixture
def query(gateway, tmp_path):
    """Asks a real Prometheus that scrapes the gateway."""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    job = {"job_name": "cdnet-pushgateway", "honor_labels": True, "static_configs": [{"targets": [gateway]}]}
    (config := tmp_path / "prometheus.yaml").write_text(
        yaml.dump({"global": {"scrape_interval": "250ms"}, "scrape_configs": [job]})
    )

    def ask(expression):
        with suppress(ConnectionError, urllib.error.URLError):
            reply = urllib.request.urlopen(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
            return [float(series["value"][1]) for series in json.load(reply)["data"]["result"]]

    options = (f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'tsdb'}", f"--web.listen-address={address}")
    with serving("prometheus", *options, log=tmp_path / "prometheus.log"):
        yield ask


def pushed(gateway):
    return urllib.request.urlopen(f"http://{gateway}/metrics").read().decode()


def test_prometheus_sees_a_run_and_every_query_finds_data(first_lab, tmp_path, gateway, query):
    lab, setting = Lab(first_lab[0].slides, tmp_path / "a störe+1"), f"monitoring.pushgateway={gateway}"
    run = lab.run(setting, "monitoring.every_hours=24", patients=range(8))
    with pytest.raises(Refusal):
        lab.prepare(setting, rows=[("slide_id", "colour")], project=run["project"])
    result("tile", "--slides", lab.slides / "S00.svs", "--store", lab.store, "--set", setting)
    wait_for(lambda: query('cdnet_last_success_timestamp_seconds{command="tile"}'))

    ours = f'store="{lab.store}", command="run"'
    assert query(f'cdnet_test_score{{{ours}, metric="auc", part="value"}}') == [run["metrics"]["auc"]["value"]]
    assert query(f'cdnet_stage_items{{{ours}, stage="embed", outcome="computed"}}') == [8]
    assert query('cdnet_stage_items{command="tile", outcome="cached"}') == [1]
    assert len(query(f"cdnet_stage_per_second{{{ours}}} > 0")) == 5
    assert query("cdnet_pretrain_loss > 0")
    assert query("cdnet_last_failure_timestamp_seconds > cdnet_last_success_timestamp_seconds")

    dashboard = json.loads((MANIFESTS / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            assert query(re.sub(r"\$\w+", ".*", target["expr"].replace("$command", "run"))), panel["title"]
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert query(f'{metric}{{{label}!=""}}')
    for metric in set(re.findall(r"\b(?:cdnet_\w+[a-z]|push_time_seconds)\b", yaml.dump(RULES, width=1000))):
        assert query(metric), metric

    page = urllib.request.urlopen(f"http://{gateway}/metrics").read()
    own = b"".join(line for line in page.splitlines(keepends=True) if re.match(rb"(# \w+ )?cdnet_", line))
    subprocess.run([program("promtool"), "check", "metrics"], input=own, check=True)


def test_a_long_step_reports_as_it_goes_and_a_failure_keeps_the_last_success(lab, gateway, monkeypatch):
    setting = f"monitoring.pushgateway=http://{gateway}/"
    lab.run(setting)
    success = re.search(r"^cdnet_last_success.*", pushed(gateway), re.MULTILINE)[0]
    monkeypatch.setattr(monitor, "_PUSH_SECONDS", 1e-9)
    monkeypatch.setattr("cdnet.graph.run._PROGRESS_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt), monitor.monitored(run := lab.prepare(setting)):
        run.progress("pretrain", 0, 100)
        run.progress("pretrain", 25, 100, loss=3.5, tiles_per_second=80)
        wait_for(lambda: re.search(r"^cdnet_pretrain_loss.* 3.5$", pushed(gateway), re.MULTILINE))
        assert re.search(r'^cdnet_progress_ratio.*stage="pretrain".* 0.25$', pushed(gateway), re.MULTILINE)
        raise KeyboardInterrupt
    assert success in pushed(gateway)
    assert "cdnet_last_failure_timestamp_seconds" in pushed(gateway)


def test_promoting_the_refused_model_by_hand_ends_the_alert(lab, first, gateway):
    refused = lab.run(f"monitoring.pushgateway={gateway}", "mil.seed=1", "retrain.min_patients=13")
    for run, value in ((first, "1"), (refused, "0")):
        result("models", "promote", run["run"], "--store", lab.store)
        assert re.findall(r"^cdnet_promotion_refused.* (\d)$", pushed(gateway), re.MULTILINE) == [value]


def test_each_target_has_metrics_of_its_own(lab, gateway):
    setting = f"monitoring.pushgateway={gateway}"
    _, *rows = sheet_rows(range(FIRST))
    lab.prepare(setting)
    lab.prepare(setting, "cohort.label_column=ER", rows=[("slide_id", "patient_id", "ER"), *rows])
    starts = re.findall(r"^cdnet_last_start.*", pushed(gateway), re.MULTILINE)
    assert sorted('target="er"' in line for line in starts) == [False, True]


def test_a_studys_runs_keep_the_study_from_seeming_stalled_and_do_not_end_it(lab, gateway):
    study = lab.prepare(f"monitoring.pushgateway={gateway}", dry=True)
    study.plan.study = StudyDesign(rows=[["cdnet"]], table=None)
    [child] = pretraining_runs(study)
    with monitor.monitored(child):
        child.finish()
    assert re.findall(r'^push_time_seconds.*command="(\w+)"', pushed(gateway), re.MULTILINE) == ["study"]
    assert "cdnet_last_success" not in pushed(gateway)


@pytest.mark.parametrize("trouble", ["down", "hanging", "not a gateway"])
def test_a_gateway_in_trouble_costs_one_warning(lab, api, trouble, monkeypatch):
    monkeypatch.setattr(monitor, "_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("cdnet.cluster.pushgateway._TIMEOUT_SECONDS", 3600)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        port = {"down": free_ports(1)[0], "hanging": deaf.getsockname()[1], "not a gateway": api.server_port}[trouble]
        assert lab.run(f"monitoring.pushgateway=127.0.0.1:{port}")["action"] == "unchanged"
    assert sum("not reaching the Pushgateway" in event.text for event in lab.heard) == 1


@pytest.mark.parametrize("address", ["ftp://gateway", "http://gateway:port", "http://me:secret@gateway", "http://"])
def test_an_address_that_cannot_work_is_refused(address):
    with pytest.raises(Refusal, match=r"monitoring\.pushgateway"):
        load_settings(pairs=[f"monitoring.pushgateway={address}"])


def test_promtool_passes_the_alerts(tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.dump(RULES))
    (tmp_path / "tests.yaml").write_text(cases := Path(__file__).with_name("alerts.test.yaml").read_text())
    done = subprocess.run([program("promtool"), "test", "rules", "tests.yaml"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    assert all(rule["alert"] in cases for rule in RULES["groups"][0]["rules"] if "alert" in rule)
