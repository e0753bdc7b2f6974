"""A stand-in for the API of Kubeflow Pipelines 2.17, with the rules of the real one that a client can trip over."""

import json
import re
import threading
import uuid
from datetime import UTC, datetime, timedelta
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import yaml

from cdnet.components.request import request_from
from tests.ops import driver
from tests.ops.workflow import Workflow

IMAGE = f"registry.example/cdnet@sha256:{'a' * 64}"
PLACES = ("--slides", "gs://b/slides", "--labels", "gs://b/labels.csv", "--store", "gs://b/store")
_IDS = {
    "pipelines": "pipeline_id",
    "pipeline_versions": "pipeline_version_id",
    "experiments": "experiment_id",
    "runs": "run_id",
    "recurringruns": "recurring_run_id",
}
_PAGE = 2
_COLUMNS = {
    "pipelines": {"display_name": 128, "namespace": 63},
    "pipeline_versions": {"display_name": 127},
    "experiments": {"display_name": 128, "namespace": 63},
    "runs": {"display_name": 255, "description": 255, "service_account": 255},
    "recurringruns": {"display_name": 255, "description": 255, "service_account": 255, "cron": 255},
}
"""The widths in the server's database, from its backend/src/apiserver/model."""
_ARGUMENT_BYTES = 128 << 10
"""Linux's limit on one argument. The server passes all of a run's parameters to its first pod in one."""
_HEADER_BYTES = 16 << 10
"""Node's limit on a request's URL and headers, which the UI's server keeps."""


def request_of(run):
    """Returns the request that the first task of a run, or of a recurring run, would make."""
    defaults = dict.fromkeys(("project", "settings", "encoder"), "") | {"preset": "tcga-lung", "shards": 1}
    return request_from(**defaults | run["runtime_config"]["parameters"], gpus=-1)


class Refused(Exception):
    pass


class KubeflowApi(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.kept = {kind: [] for kind in _IDS}
        self.states = ["PENDING", "RUNNING", "SUCCEEDED"]
        """The states that successive polls of a run return. A number is an HTTP error."""
        self.multi_user = False
        self.token = None
        self.login_page = False
        self.killed_runs = False
        """Whether a recurring run was deleted in a way that also deletes its runs."""
        self.unrecorded = []
        """Runs and recurring runs that were made in Kubernetes, and then not stored. No request lists them."""
        self.database_is_full = False
        self.workflow = Workflow()
        """The Argo workflow of every run."""
        self.is_ui = True
        """Whether requests pass through the UI's server."""
        self.has_v1beta1 = True
        self.before = {}
        """For a request, a function that is called once just before it is served."""
        self._clock = datetime(2026, 1, 1, tzinfo=UTC)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, request, query, body, headers):
        if self.token and headers["authorization"] != f"Bearer {self.token}":
            raise Refused(401, "Unauthenticated")
        self.before.pop(request, lambda: None)()
        match re.split("[ /:]", request):
            case ["GET", "healthz"]:
                return {"multi_user": self.multi_user}
            case ["POST", "pipelines", "upload_version"]:
                form = message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body)
                spec, platform = yaml.load_all(form.get_payload(0).get_payload(decode=True), yaml.CSafeLoader)
                if '"policy":' in json.dumps(spec):
                    raise Refused(400, "unknown template format")
                version = {"display_name": query["name"], "pipeline_id": query["pipelineid"]}
                version |= {"description": query["description"]} if "description" in query else {}
                self.get("pipelines", query["pipelineid"])
                spec = {"pipeline_spec": spec, "platform_spec": platform}
                return self.add("pipeline_versions", version | {"pipeline_spec": spec})
            case ["GET", "pipelines", _, "versions"]:
                return self._list("pipeline_versions", query)
            case ["GET", "pipelines", _, "versions", version]:
                return self.get("pipeline_versions", version)
            case ["GET", kind]:
                if self.multi_user and not query.get("namespace"):
                    raise Refused(400, "Namespace cannot be empty in multi-user mode")
                return self._list(kind, query)
            case ["POST", "runs" | "recurringruns" as kind]:
                return self.add(kind, self._checked(json.loads(body, parse_int=float)))
            case ["POST", kind]:
                return self.add(kind, json.loads(body))
            case ["GET", "runs", run]:
                state = self.states.pop(0) if len(self.states) > 1 else self.states[0]
                if isinstance(state, int):
                    raise Refused(state, "No answer from the database")
                found = self.get("runs", run)
                if len(json.dumps(found["runtime_config"])) > _ARGUMENT_BYTES:
                    state = "FAILED"
                return found | {"state": state, "run_details": {"task_details": self.workflow.task_details()}}
            case ["GET", "", "apis", "v1beta1", "runs", run] if self.has_v1beta1:
                return {"pipeline_runtime": {"workflow_manifest": self.workflow.manifest()}}
            case ["GET", "", "k8s", "pod", "logs"] if self.is_ui:
                if query["podnamespace"] != "kubeflow" or query["podname"] not in self.workflow.logs:
                    raise Refused(500, "Could not get main container logs")
                return self.workflow.logs[query["podname"]]
            case ["GET", "", "apis", "v1alpha1", "runs", _, "nodes", pod, "log"] if not self.is_ui:
                return self.workflow.logs.get(pod, {"error_message": "Failed to read logs for run"})
            case ["POST", "recurringruns", name, mode]:
                self.get("recurringruns", name)["mode"] = mode.upper()
                return {}
            case ["DELETE", "recurringruns", name]:
                self.kept["recurringruns"].remove(self.get("recurringruns", name))
                self.killed_runs |= query.get("propagation_policy") != "ORPHAN"
                return {}
        raise Refused(404, "Not Found")

    def get(self, kind, name):
        for item in self.kept[kind]:
            if item[_IDS[kind]] == name:
                return item
        raise Refused(404, f"{name} not found")

    def add(self, kind, item):
        if not kind.endswith("runs") and any(had["display_name"] == item["display_name"] for had in self.kept[kind]):
            raise Refused(409, f"The name {item['display_name']} already exist")
        texts = item | item.get("trigger", {}).get("cron_schedule", {})
        too_long = [column for column, width in _COLUMNS[kind].items() if len(texts.get(column) or "") > width]
        if too_long or (self.database_is_full and kind.endswith("runs")):
            self.unrecorded += [item] if kind.endswith("runs") else []
            raise Refused(500, f"Data too long for column {too_long[0]}" if too_long else "The table is full")
        self._clock += timedelta(seconds=1)
        self.kept[kind].append(item | {_IDS[kind]: str(uuid.uuid4()), "created_at": self._clock.isoformat()})
        return self.kept[kind][-1]

    def _checked(self, run):
        self.get("experiments", run["experiment_id"])
        version = self.get("pipeline_versions", run["pipeline_version_reference"]["pipeline_version_id"])
        if unknown := driver.unknown_fields(version["pipeline_spec"]["platform_spec"]):
            raise Refused(400, f"Failed to unmarshal the Kubernetes config: unknown field {unknown}")
        declared = version["pipeline_spec"]["pipeline_spec"]["root"]["inputDefinitions"]["parameters"]
        for name, value in run["runtime_config"]["parameters"].items():
            if name not in declared or isinstance(value, str) != (declared[name]["parameterType"] == "STRING"):
                raise Refused(400, f"Invalid parameter {name}")
        return run

    def _list(self, kind, query):
        found = self.kept[kind]
        for rule in json.loads(query.get("filter", "{}")).get("predicates", []):
            found = [item for item in found if item.get(rule["key"]) == rule["stringValue"]]
        start = int(query.get("page_token") or 0)
        page = {kind.replace("recurringruns", "recurringRuns"): found[start : start + _PAGE]} if found else {}
        return page | ({"next_page_token": str(start + _PAGE)} if len(found) > start + _PAGE else {})


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = f"{self.command} {url.path.removeprefix('/apis/v2beta1/')}"
        try:
            if self.server.is_ui and len(self.path) + len(str(self.headers)) > _HEADER_BYTES:
                raise Refused(431, "Request Header Fields Too Large")
            status, reply = 200, self.server.answer(request, dict(parse_qsl(url.query)), body, self.headers)
        except Refused as refusal:
            status, reply = refusal.args[0], {"message": refusal.args[1]}
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        data = b"<html>Log in</html>" if self.server.login_page else data
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass
