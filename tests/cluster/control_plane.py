"""A real Kubernetes API server on loopback, with Trainer's types and webhook, our manifests and a node's logs."""

import base64
import json
import secrets
import ssl
import subprocess
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import requests
from kubeflow_trainer_api import models

from cdnet.cluster.trainjob import GROUP, VERSION, JobLayout, manifest
from tests.cluster import admission
from tests.servers import free_ports, program, serving, wait_for

MANIFESTS = Path(__file__).parents[2] / "manifests"
NAMESPACE = "kubeflow"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
BATCH = f"/apis/batch/v1/namespaces/{NAMESPACE}"
TRAINER = f"/apis/{GROUP}/{VERSION}/namespaces/{NAMESPACE}"
_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


class ControlPlane:
    """Calls the API server as an administrator, with strict validation. The server is to read `tokens.csv`."""

    def __init__(self, folder, url):
        token = secrets.token_hex()
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self.folder, self.url, self.certificate = folder, url, str(folder / "apiserver.crt")
        self.logs, self._session = defaultdict(list), requests.Session()
        self._session.headers["Authorization"] = f"Bearer {token}"
        self._session.trust_env, self._session.verify = False, self.certificate
        self.admin = self.kubeconfig("admin", token)

    def request(self, method, path, body=None, **query):
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        query = {"fieldValidation": "Strict", **query} if body else query
        return self._session.request(method, self.url + path, json=body, params=query, headers=headers, timeout=60)

    def call(self, method, path, body=None, **query):
        reply = self.request(method, path, body, **query)
        assert reply.ok, reply.text
        return reply.json()

    def is_ready(self):
        try:
            return self.request("GET", "/readyz").ok
        except OSError:
            return False

    def kubectl(self, *arguments):
        command = [program("kubectl"), "--kubeconfig", self.admin, "--cache-dir", self.folder / "cache", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    def account(self, name):
        """Returns a kubeconfig with the service account's own token."""
        self.request("POST", f"{CORE}/serviceaccounts", {"metadata": {"name": name}})
        issued = self.call("POST", f"{CORE}/serviceaccounts/{name}/token", {"spec": {"expirationSeconds": 86400}})
        return self.kubeconfig(name, issued["status"]["token"])

    def kubeconfig(self, name, token):
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {"server": self.url, "certificate-authority": self.certificate}}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return str(path)

    def write_log(self, pod, line):
        self.logs[pod].append(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}000Z {line}\n")

    def jobs(self):
        return self.call("GET", f"{TRAINER}/trainjobs")["items"]


@contextmanager
def control_plane(folder):
    clients, peers, port = free_ports(3)
    key = folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    etcd = f"http://127.0.0.1:{clients}"
    peer = f"http://127.0.0.1:{peers}"
    plane = ControlPlane(folder, f"https://127.0.0.1:{port}")
    etcd_options = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    options = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": plane.url,
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",
        "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
        "kubelet-preferred-address-types": "InternalIP",
    }
    with ExitStack() as stack:
        for name, given in (("etcd", etcd_options), ("kube-apiserver", options)):
            flags = [f"--{option}={value}" for option, value in given.items()]
            server = stack.enter_context(serving(name, *flags, log=folder / f"{name}.log"))
        wait_for(lambda: server.poll() is not None or plane.is_ready())
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
        install(plane)
        stack.enter_context(_kubelet(plane))
        stack.enter_context(webhook(plane))
        yield plane


def install(plane):
    """Installs the resource types of Kubeflow and the Prometheus operator, and then cdnet's manifests."""
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    for kind in ("TrainJob", "TrainingRuntime"):
        schema = getattr(models, f"TrainerV1alpha1{kind}").model_json_schema(by_alias=True)
        structural = _structural(schema, schema["$defs"])
        structural["properties"]["metadata"] = {"type": "object"}
        _define(plane, GROUP, VERSION, kind, structural)
    for kind in ("ServiceMonitor", "PrometheusRule"):
        _define(plane, "monitoring.coreos.com", "v1", kind, _ANYTHING)
    plane.kubectl("apply", "--validate=strict", "--kustomize", MANIFESTS)


def _define(plane, group, version, kind, schema):
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": (plural := f"{kind.lower()}s")}}
    spec["versions"] = [served | {"schema": {"openAPIV3Schema": schema}}]
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    wait_for(lambda: f'"{plural}"' in plane.request("GET", f"/apis/{group}/{version}").text)


def _structural(schema, definitions):
    """Returns the schema of one of Trainer's pydantic models, in the subset that a resource definition takes."""
    if "anyOf" in schema:
        return _structural(schema["anyOf"][0], definitions)
    if name := schema.get("$ref", "").rpartition("/")[2]:
        either = name.endswith(("Quantity", "IntOrString"))
        return {"x-kubernetes-int-or-string": True} if either else _structural(definitions[name], definitions)
    if schema["type"] == "array":
        return {"type": "array", "items": _structural(schema["items"], definitions)}
    if schema["type"] != "object":
        return {"type": schema["type"]}
    if fields := schema.get("properties"):
        properties = {name: _structural(field, definitions) for name, field in fields.items()}
        return {"type": "object", "properties": properties, "required": schema.get("required", [])}
    if isinstance(values := schema.get("additionalProperties"), dict):
        return {"type": "object", "additionalProperties": _structural(values, definitions)}
    return dict(_ANYTHING)


@contextmanager
def _kubelet(plane):
    """The API server fetches a pod's log from its node."""

    class Logs(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            url = urlsplit(self.path)
            query, pod = parse_qs(url.query), url.path.split("/")[3]
            assert query["timestamps"] == ["true"]
            body = "".join(plane.logs[pod][-int(query["tailLines"][0]) :]).encode()
            self.send_response_only(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    with _serving_https(plane, Logs) as port:
        status = {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
        status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": port}}
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": "only"}, "status": status})
        yield


@contextmanager
def webhook(plane):
    """The API server asks Trainer about each TrainJob that is created or changed, dry runs included."""

    class Reviews(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            job = request["object"]
            runtime = plane.request("GET", f"{TRAINER}/trainingruntimes/{job['spec']['runtimeRef']['name']}")
            faults = list(admission.faults(job, request["oldObject"], runtime.json() if runtime.ok else None))
            response = {"uid": request["uid"], "allowed": not faults}
            response |= {"status": {"code": 403, "message": "; ".join(faults)}} if faults else {}
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review | {"response": response}).encode())

    with _serving_https(plane, Reviews) as port:
        authority = base64.b64encode(Path(plane.certificate).read_bytes()).decode()
        rule = {"apiGroups": [GROUP], "apiVersions": [VERSION], "resources": ["trainjobs"]}
        validator = {
            "name": f"validator.trainjob.{GROUP}",
            "clientConfig": {"url": f"https://127.0.0.1:{port}", "caBundle": authority},
            "rules": [rule | {"operations": ["CREATE", "UPDATE"]}],
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        configuration = {"metadata": {"name": "trainer"}, "webhooks": [validator]}
        plane.call("POST", "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", configuration)
        probe = manifest("probe", JobLayout("image", 1, 1, None, 1), ["true"], seconds=1)
        probe["spec"]["runtimeRef"]["name"] = "absent"
        wait_for(
            lambda: "denied the request" in plane.request("POST", f"{TRAINER}/trainjobs", probe, dryRun="All").text
        )
        yield


@contextmanager
def _serving_https(plane, handler):
    """Serves HTTPS on loopback, and yields the port. The certificate is the API server's own."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(plane.certificate, plane.folder / "apiserver.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()
