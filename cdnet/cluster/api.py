"""The calls that cdnet makes to Kubernetes, in one namespace."""

import json
import os
from collections.abc import Callable
from typing import Any

import yaml
from kubernetes import client, config
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from cdnet.cluster.trainjob import GROUP, NODE, PLURAL, VERSION
from cdnet.errors import Refusal

RIGHTS = {
    (GROUP, PLURAL): ("create", "get", "patch", "delete"),
    ("", "pods"): ("list",),
    ("", "pods/log"): ("get",),
}
"""The rights that these calls need, which are exactly those that `manifests/rights.yaml` grants."""

_TIMEOUT_SECONDS = 30
_LOG_LINES = 300
_HINTS = {
    400: "cdnet needs Kubeflow Trainer 2.2 or later.",
    403: "Apply cdnet's manifests with `kubectl apply -k manifests`. They hold its rights and its training runtime.",
    404: "Check that Kubeflow Trainer is installed.",
}

Object = dict[str, Any]


class KubernetesApi:
    """The default `retries` last about ten minutes, so that training outlives a restart of the control plane."""

    def __init__(self, namespace: str, retries: int = 15, account: str | None = None) -> None:
        self.namespace = namespace
        self._jobs = (GROUP, VERSION, namespace, PLURAL)
        self._client = _connect(retries)
        self._logs = client.CoreV1Api(_connect(retries=0))  # a lost node's log must not hold up the launcher
        if account:
            self._client.set_default_header("Impersonate-User", f"system:serviceaccount:{namespace}:{account}")
        self._custom = client.CustomObjectsApi(self._client)

    def create_job(self, job: Object, dry: bool = False) -> None:
        """Creates the TrainJob, unless its name is taken."""
        create = self._custom.create_namespaced_custom_object
        options = {"dry_run": "All"} if dry else {}
        _call("create the TrainJob", create, *self._jobs, job, field_validation="Strict", unless=409, **options)

    def job(self, name: str) -> Object | None:
        return _call("read the TrainJob", self._custom.get_namespaced_custom_object, *self._jobs, name, unless=404)

    def patch_job(self, name: str, patch: Object) -> None:
        _call("adopt the TrainJob", self._custom.patch_namespaced_custom_object, *self._jobs, name, patch, unless=404)

    def delete_job(self, name: str) -> None:
        delete = self._custom.delete_namespaced_custom_object
        _call("delete the TrainJob", delete, *self._jobs, name, propagation_policy="Background", unless=404)

    def pods(self, job: str) -> list[Object]:
        list_pods = client.CoreV1Api(self._client).list_namespaced_pod
        selector = f"jobset.sigs.k8s.io/jobset-name={job}"
        return _call("list the job's pods", list_pods, self.namespace, label_selector=selector)["items"]

    def log(self, pod: str) -> list[str]:
        """Returns the pod's last lines, each after its timestamp. A pod that has not started or is lost has none."""
        try:
            reply = self._logs.read_namespaced_pod_log(
                pod,
                self.namespace,
                container=NODE,
                timestamps=True,
                tail_lines=_LOG_LINES,
                _preload_content=False,
                _request_timeout=_TIMEOUT_SECONDS,
            )
            return reply.data.decode(errors="replace").split("\n")[:-1]
        except (client.ApiException, HTTPError):
            return []

    def missing_rights(self) -> list[str]:
        ask = client.AuthorizationV1Api(self._client).create_self_subject_access_review
        missing = []
        for (group, path), verbs in RIGHTS.items():
            resource, _, subresource = path.partition("/")
            about = {"namespace": self.namespace, "group": group, "resource": resource, "subresource": subresource}
            for verb in verbs:
                review = _call("review rights", ask, {"spec": {"resourceAttributes": about | {"verb": verb}}})
                if not review["status"]["allowed"]:
                    missing.append(f"{verb} {path}")
        return missing


def _connect(retries: int) -> client.ApiClient:
    settings = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(settings)
        else:
            config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=settings)
    except (config.ConfigException, yaml.YAMLError) as error:
        raise Refusal(f"There is no Kubernetes cluster to connect to. Check your kubeconfig: {error}") from None
    settings.retries = Retry(
        retries,
        allowed_methods=None,
        status_forcelist=(429, 500, 502, 503, 504),
        backoff_factor=0.5,
        backoff_max=60,
        raise_on_status=False,
    )
    return client.ApiClient(settings)


def _call(purpose: str, method: Callable[..., Any], *arguments: Any, unless: int = 0, **options: Any) -> Any:
    """Returns the reply, or None if its HTTP status is `unless`. Any other error becomes a refusal."""
    try:
        reply = method(*arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT_SECONDS)
        return json.loads(reply.data)
    except client.ApiException as error:
        if error.status == unless:
            return None
        try:
            reason = json.loads(error.body)["message"]
        except (KeyError, TypeError, ValueError):
            reason = error.reason
        raise Refusal(f"Cannot {purpose}: {reason}. {_HINTS.get(error.status, '')}".strip()) from None
    except HTTPError as error:
        raise Refusal(f"Cannot {purpose}, because Kubernetes does not answer: {error}") from None
