"""A client for pipeline versions, runs and recurring runs, on Kubeflow Pipelines 2.17 or later."""

import io
import json
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import kfp
from kfp_server_api import ApiException, V2beta1Pipeline
from urllib3.exceptions import HTTPError

from cdnet.cluster import failures, limits
from cdnet.cluster.package import Package
from cdnet.cluster.pending import PendingWatch
from cdnet.errors import Refusal
from cdnet.events import Event, Listener
from cdnet.wording import examples

T = TypeVar("T")

_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 10
_SILENCE_SECONDS = 900
"""How long `follow` waits for a server that does not answer, as when a port-forward has dropped."""
FINAL_STATES = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


class RunUnreachable(Refusal):
    """The server stopped answering about a run, which may still be going."""


@dataclass(frozen=True)
class PipelineVersion:
    pipeline_id: str
    version_id: str


@dataclass(frozen=True)
class RunSpec:
    """What a run, or each run of a schedule, starts with."""

    name: str
    version: PipelineVersion
    parameters: Mapping[str, Any]
    experiment: str
    service_account: str | None


class _Client(kfp.Client):
    def get_kfp_healthz(self, sleep_duration: int = 5) -> Any:
        """Replaces kfp's check, which has no timeout, logs tracebacks for a wrong address and accepts a login page."""
        reply = self._healthz_api.healthz_service_get_healthz(_preload_content=False, _request_timeout=_TIMEOUT_SECONDS)
        try:
            multi_user = json.loads(reply.data).get("multi_user")
        except (ValueError, AttributeError):
            raise Refusal(
                f"{self._uihost} answers, but not as the Kubeflow Pipelines API. If it asks for a login, set "
                "CDNET_KUBEFLOW_TOKEN."
            ) from None
        return self.api_models.V2beta1GetHealthzResponse(multi_user=multi_user)


class Kubeflow:
    def __init__(self, host: str, namespace: str | None, token: str | None) -> None:
        if not host.startswith(("http://", "https://")):
            raise Refusal(f"--host must start with http:// or https://, as in http://localhost:8080, not {host!r}.")
        limits.check_length("--namespace", namespace, limits.NAMESPACE_BYTES)
        self._host = host.partition("#")[0].rstrip("/")
        with self._request("answer"), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self._client = _Client(self._host, namespace=namespace or "kubeflow", existing_token=token)
            multi_user = self._client.get_kfp_healthz().multi_user

        self._namespace = None
        if multi_user:
            self._namespace = namespace or self._client.get_user_namespace()
            if not self._namespace:
                raise Refusal(f"Kubeflow at {self._host} has several users. Name your profile with --namespace.")

    def upload(self, package: Package, listener: Listener) -> PipelineVersion:
        """Returns the package's version, which is uploaded only if Kubeflow does not have it yet."""
        what = "The pipeline version's name"
        limits.check_length(what, package.version, limits.VERSION_BYTES, "Rename the pipeline.")

        def find() -> str | None:
            by_name = {"operation": "EQUALS", "key": "display_name", "stringValue": package.version}
            page = self._client.list_pipeline_versions(pipeline_id, filter=json.dumps({"predicates": [by_name]}))
            return page.pipeline_versions[0].pipeline_version_id if page.pipeline_versions else None

        def create() -> str:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "pipeline.yaml")
                file.write_bytes(package.text)
                created = self._client.upload_pipeline_version(
                    str(file), package.version, pipeline_id, description=package.description
                )
            listener(Event("note", f"Uploaded the pipeline as {package.version}."))
            return created.pipeline_version_id

        with self._request("accept the pipeline"):
            pipeline_id = self._pipeline_id(package.name)
            return PipelineVersion(pipeline_id, _find_or_create(find, create))

    def download(self, version: PipelineVersion) -> Package:
        with self._request("return the pipeline"):
            spec = self._client.get_pipeline_version(version.pipeline_id, version.version_id).pipeline_spec
        documents = [spec["pipeline_spec"], spec["platform_spec"]] if "platform_spec" in spec else [spec]
        text = "\n---\n".join(map(json.dumps, documents))
        return Package(text.encode(), "The schedule's pipeline")

    def description_of(self, version: PipelineVersion) -> str:
        """Returns the version's description, which is empty if it has none or was deleted."""
        with self._request("describe the pipeline"):
            try:
                return self._client.get_pipeline_version(version.pipeline_id, version.version_id).description or ""
            except ApiException as error:
                if error.status == 404:
                    return ""
                raise

    def start(self, spec: RunSpec) -> str:
        """Starts a run, and returns its id."""
        with self._request("start the run"):
            return self._client.run_pipeline(**self._arguments(spec)).run_id

    def link(self, run_id: str) -> str:
        return f"{self._host}/#/runs/details/{run_id}"

    def follow(self, run_id: str, listener: Listener) -> tuple[str, str]:
        """Waits for the run to end. Returns its final state and, unless it succeeded, the reason."""
        state = None
        pending = PendingWatch(run_id, self._get)
        while True:
            run = self._poll(run_id)
            if run.state == "SUCCEEDED":
                return run.state, ""
            if run.state in FINAL_STATES:
                return run.state, failures.explain(run_id, self._get) or _failed_tasks(run)
            if run.state and run.state != state:
                listener(Event("note", f"The run is {run.state.lower()}."))
            state = run.state
            for line in pending.news():
                listener(Event("note", line))
            time.sleep(_POLL_SECONDS)

    def create_recurring_run(self, spec: RunSpec, cron: str, description: str, enabled: bool) -> None:
        """Creates a recurring run that starts one run at a time, and does not make up for missed runs.

        It is created disabled and enabled afterwards, so one that the server fails to record never starts a run.
        """
        what = "The record of the schedule's experiment, cron and time zones"
        limits.check_length(what, description, remedy="Shorten --experiment or --cron.")
        with self._request("create the schedule"):
            created = self._client.create_recurring_run(
                **self._arguments(spec),
                cron_expression=cron,
                description=description,
                enabled=False,
                max_concurrency=1,
                no_catchup=True,
            )
        if enabled:
            with self._request(f"enable the new schedule (`cdnet schedule resume {spec.name}` tries again)"):
                self._client.enable_recurring_run(created.recurring_run_id)

    def recurring_runs(self) -> list[Any]:
        found: list[Any] = []
        token = ""
        with self._request("list the schedules"):
            while True:
                page = self._client.list_recurring_runs(token, page_size=100, namespace=self._namespace)
                found += page.recurring_runs or []
                token = page.next_page_token
                if not token:
                    return found

    def set_enabled(self, recurring_run_id: str, enabled: bool) -> None:
        with self._request("change the schedule"):
            if enabled:
                self._client.enable_recurring_run(recurring_run_id)
            else:
                self._client.disable_recurring_run(recurring_run_id)

    def delete_recurring_run(self, recurring_run_id: str) -> None:
        """Deletes a recurring run. Without the ORPHAN policy, Kubernetes would also delete a run that is under way."""
        with self._request("remove the schedule"):
            api = self._client.recurring_runs
            api.recurring_run_service_delete_recurring_run(recurring_run_id, propagation_policy="ORPHAN")

    def _pipeline_id(self, name: str) -> str:
        """Finds the pipeline, or creates it empty. `upload_pipeline` would add a version not named by its content."""
        pipeline = V2beta1Pipeline(name=name, display_name=name, namespace=self._namespace)
        return _find_or_create(
            lambda: self._client.get_pipeline_id(name, self._namespace),
            lambda: self._client.pipelines.pipeline_service_create_pipeline(pipeline).pipeline_id,
        )

    def _arguments(self, spec: RunSpec) -> dict[str, Any]:
        limits.check_length("The name", spec.name)
        limits.check_length("--experiment", spec.experiment, limits.EXPERIMENT_BYTES)
        limits.check_length("--service-account", spec.service_account)
        return {
            "experiment_id": self._client.create_experiment(spec.experiment, namespace=self._namespace).experiment_id,
            "job_name": spec.name,
            "params": dict(spec.parameters),
            "pipeline_id": spec.version.pipeline_id,
            "version_id": spec.version.version_id,
            "service_account": spec.service_account,
        }

    def _poll(self, run_id: str) -> Any:
        """Returns the server's record of the run, and retries transient errors."""
        deadline = time.monotonic() + _SILENCE_SECONDS
        while True:
            try:
                return self._client.runs.run_service_get_run(run_id, _request_timeout=_TIMEOUT_SECONDS)
            except (ApiException, HTTPError) as error:
                is_transient = isinstance(error, HTTPError) or error.status in (0, 408, 429) or error.status >= 500
                if not is_transient or time.monotonic() > deadline:
                    message = f"Run {run_id} may still be going, but cannot be followed: {_describe(error)}"
                    raise RunUnreachable(message) from None
            time.sleep(_POLL_SECONDS)

    def _get(self, path: str, **query: str) -> Iterator[str]:
        """Yields the lines of the reply for a path that kfp has no method for. It stops early if the request fails."""
        with suppress(ApiException, HTTPError):
            reply = self._client.runs.api_client.call_api(
                path,
                "GET",
                query_params=list(query.items()),
                auth_settings=["Bearer"],
                _preload_content=False,
                _request_timeout=_TIMEOUT_SECONDS,
            )
            for line in reply:
                yield line.decode(errors="replace")

    @contextmanager
    def _request(self, action: str) -> Iterator[None]:
        """Turns an error of the server or the network into a refusal that names the action."""
        try:
            with redirect_stdout(io.StringIO()):  # kfp prints a link at each step
                yield
        except (ApiException, HTTPError) as error:
            raise Refusal(f"Kubeflow at {self._host} did not {action}: {_describe(error)}") from None


def _find_or_create(find: Callable[[], T | None], create: Callable[[], T]) -> T:
    try:
        return find() or create()
    except ApiException:
        found = find()  # another client may have created it first
        if not found:
            raise
        return found


def _describe(error: ApiException | HTTPError) -> str:
    if isinstance(error, HTTPError):
        return f"{getattr(error, 'reason', error)}. Check the address, and that any port-forward is running."
    reason = error.reason
    with suppress(ValueError, TypeError, AttributeError):  # the body may be absent, or not a JSON object
        body = json.loads(error.body)
        reason = body.get("message") or body.get("error_message") or reason
    hint = ""
    if error.status in (401, 403):
        hint = " Check --namespace and CDNET_KUBEFLOW_TOKEN."
    elif "unknown template format" in str(reason):  # all that it says of a pipeline with a field that it does not know
        hint = " The server is too old for this pipeline. cdnet needs 2.17 or later, and --retry-policy needs 2.18."
    return f"{str(reason).rstrip('.')} (HTTP {error.status}).{hint}"


def _failed_tasks(run: Any) -> str:
    """Names the failed tasks, which is all that a server without the v1beta1 API tells."""
    tasks = (run.run_details and run.run_details.task_details) or []
    # The list also has every loop, step and attempt, such as `tile(0)`. A task is an entry that has a driver.
    drivers = {task.display_name for task in tasks if task.display_name.endswith("-driver")}
    task_names = {name.removesuffix("-driver") for name in drivers} - {"root", "iteration-item"}
    failed = sorted({task.display_name for task in tasks if task.state == "FAILED"} & (task_names | drivers))
    return f"Failed tasks: {examples(failed)}." if failed else ""
