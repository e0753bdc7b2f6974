"""The Kubeflow Pipelines API: versions, runs and recurring runs."""

import io
import json
import re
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
from cdnet.errors import Refusal
from cdnet.events import Event, Listener
from cdnet.wording import examples

T = TypeVar("T")

_TIMEOUT_SECONDS, _POLL_SECONDS, _SILENCE_SECONDS = 30, 10, 900
_ENDS = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


class RunUnreachable(Refusal):
    """A run that was being followed may still be going."""


@dataclass(frozen=True)
class Version:
    pipeline_id: str
    version_id: str


@dataclass(frozen=True)
class Launch:
    """What a run, or each run of a schedule, starts with."""

    name: str
    version: Version
    parameters: Mapping[str, Any]
    experiment: str
    service_account: str | None


class _Client(kfp.Client):
    def get_kfp_healthz(self, sleep_duration: int = 5) -> Any:
        """kfp's own has no time limit, logs five tracebacks for a wrong address, and takes a login page for health."""
        reply = self._healthz_api.healthz_service_get_healthz(_preload_content=False, _request_timeout=_TIMEOUT_SECONDS)
        try:
            return self.api_models.V2beta1GetHealthzResponse(multi_user=json.loads(reply.data).get("multi_user"))
        except (ValueError, AttributeError):
            raise Refusal(
                f"{self._uihost} answers, but not as the Kubeflow Pipelines API. If it wants a login, set "
                "CDNET_KUBEFLOW_TOKEN."
            ) from None


class Kubeflow:
    def __init__(self, host: str, namespace: str | None, token: str | None) -> None:
        if not host.startswith(("http://", "https://")):
            raise Refusal(f"--host must start with http:// or https://, as in http://localhost:8080, not {host!r}.")
        limits.check_length("--namespace", namespace, limits.NAMESPACE_BYTES)
        self._host = host.partition("#")[0].rstrip("/")
        with self._asking("answer"), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self._client = _Client(self._host, namespace=namespace or "kubeflow", existing_token=token)
            multi_user = self._client.get_kfp_healthz().multi_user
        self._namespace = (namespace or self._client.get_user_namespace()) if multi_user else None
        if multi_user and not self._namespace:
            raise Refusal(f"Kubeflow at {self._host} has several users. Name your profile with --namespace.")

    def upload(self, package: Package, listener: Listener) -> Version:
        """Unless Kubeflow has it already."""
        limits.check_length(
            "The pipeline version's name", package.version, limits.VERSION_BYTES, "Rename the pipeline."
        )
        with self._asking("take the pipeline"):
            pipeline_id = self._pipeline(package.name)

            def send() -> Version:
                with tempfile.TemporaryDirectory() as folder:
                    (file := Path(folder, "pipeline.yaml")).write_bytes(package.text)
                    made = self._client.upload_pipeline_version(
                        str(file), package.version, pipeline_id, description=package.description
                    )
                listener(Event("note", f"Uploaded the pipeline as {package.version}."))
                return Version(pipeline_id, made.pipeline_version_id)

            return _find_or_make(lambda: self._version(pipeline_id, package.version), send)

    def download(self, version: Version) -> Package:
        with self._asking("give the pipeline"):
            spec = self._client.get_pipeline_version(version.pipeline_id, version.version_id).pipeline_spec
        documents = [spec["pipeline_spec"], spec["platform_spec"]] if "platform_spec" in spec else [spec]
        return Package("\n---\n".join(map(json.dumps, documents)).encode(), "The schedule's pipeline")

    def description_of(self, version: Version) -> str:
        """Empty if the version has none, or was deleted."""
        with self._asking("describe the pipeline"):
            try:
                return self._client.get_pipeline_version(version.pipeline_id, version.version_id).description or ""
            except ApiException as error:
                if error.status == 404:
                    return ""
                raise

    def start(self, launch: Launch) -> str:
        """The run's id."""
        with self._asking("start the run"):
            return self._client.run_pipeline(**self._arguments(launch)).run_id

    def link(self, run_id: str) -> str:
        return f"{self._host}/#/runs/details/{run_id}"

    def follow(self, run_id: str, listener: Listener) -> tuple[str, str]:
        """The state in which the run ends, and what Kubeflow says went wrong. A port-forward may drop meanwhile."""
        state, heard = None, time.monotonic()
        while True:
            try:
                run = self._client.runs.run_service_get_run(run_id, _request_timeout=_TIMEOUT_SECONDS)
            except (ApiException, HTTPError) as error:
                passing = isinstance(error, HTTPError) or error.status in (0, 408, 429) or error.status >= 500
                if not passing or time.monotonic() - heard > _SILENCE_SECONDS:
                    raise RunUnreachable(
                        f"Run {run_id} may still be going, but cannot be followed: {_why(error)}"
                    ) from None
            else:
                heard = time.monotonic()
                if run.state in _ENDS:
                    return run.state, "" if run.state == "SUCCEEDED" else self._reason(run)
                if run.state and run.state != state:
                    listener(Event("note", f"The run is {run.state.lower()}."))
                state = run.state
            time.sleep(_POLL_SECONDS)

    def recur(self, launch: Launch, cron: str, description: str, enabled: bool) -> None:
        """One run at a time, and none to make up for those that were missed.

        It is made disabled, and enabled afterwards. So one that the server fails to record never starts a run.
        """
        what = "The record of the schedule's experiment, cron and time zones"
        limits.check_length(what, description, remedy="Shorten --experiment or --cron.")
        with self._asking("make the schedule"):
            made = self._client.create_recurring_run(
                **self._arguments(launch),
                cron_expression=cron,
                description=description,
                enabled=False,
                max_concurrency=1,
                no_catchup=True,
            )
        if enabled:
            with self._asking(f"enable the new schedule, which `cdnet schedule resume {launch.name}` will do"):
                self._client.enable_recurring_run(made.recurring_run_id)

    def recurring_runs(self) -> list[Any]:
        found, token = list[Any](), ""
        with self._asking("list the schedules"):
            while True:
                page = self._client.list_recurring_runs(token, page_size=100, namespace=self._namespace)
                found += page.recurring_runs or []
                if not (token := page.next_page_token):
                    return found

    def under_way(self, recurring_run_id: str) -> list[str]:
        """The ids of its runs that have not ended. It starts one at a time, so they are among the newest."""
        only = _where("recurring_run_id", recurring_run_id)
        with self._asking("list the schedule's runs"):
            page = self._client.list_runs(sort_by="created_at desc", namespace=self._namespace, filter=only)
        return [run.run_id for run in page.runs or () if run.state not in (*_ENDS, "CANCELING")]

    def enable(self, recurring_run_id: str, enabled: bool) -> None:
        with self._asking("change the schedule"):
            (self._client.enable_recurring_run if enabled else self._client.disable_recurring_run)(recurring_run_id)

    def remove(self, recurring_run_id: str) -> None:
        """Kubernetes would also delete the run that is under way. Kubeflow heeds the policy from 2.16."""
        with self._asking("remove the schedule"):
            api = self._client.recurring_runs
            api.recurring_run_service_delete_recurring_run(recurring_run_id, propagation_policy="ORPHAN")

    def _pipeline(self, name: str) -> str:
        """Made empty: `upload_pipeline` would add a version that is not named by its content."""
        pipeline = V2beta1Pipeline(name=name, display_name=name, namespace=self._namespace)
        return _find_or_make(
            lambda: self._client.get_pipeline_id(name, self._namespace),
            lambda: self._client.pipelines.pipeline_service_create_pipeline(pipeline).pipeline_id,
        )

    def _version(self, pipeline_id: str, name: str) -> Version | None:
        found = self._client.list_pipeline_versions(pipeline_id, filter=_where("display_name", name)).pipeline_versions
        return Version(pipeline_id, found[0].pipeline_version_id) if found else None

    def _arguments(self, launch: Launch) -> dict[str, Any]:
        limits.check_length("The name", launch.name)
        limits.check_length("--experiment", launch.experiment, limits.EXPERIMENT_BYTES)
        limits.check_length("--service-account", launch.service_account)
        return {
            "experiment_id": self._client.create_experiment(launch.experiment, namespace=self._namespace).experiment_id,
            "job_name": launch.name,
            "params": dict(launch.parameters),
            "pipeline_id": launch.version.pipeline_id,
            "version_id": launch.version.version_id,
            "service_account": launch.service_account,
        }

    def _reason(self, run: Any) -> str:
        return failures.explain(run.run_id, self._get) or _failed_tasks(run)

    def _get(self, path: str, **query: str) -> Iterator[str]:
        """The lines of the answer, for a path that kfp has no call for. A request that fails gives no more."""
        with suppress(ApiException, HTTPError):
            answer = self._client.runs.api_client.call_api(
                path,
                "GET",
                query_params=list(query.items()),
                auth_settings=["Bearer"],
                _preload_content=False,
                _request_timeout=_TIMEOUT_SECONDS,
            )
            for line in answer:
                yield line.decode(errors="replace")

    @contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        try:
            with redirect_stdout(io.StringIO()):  # kfp prints a link at each step
                yield
        except (ApiException, HTTPError) as error:
            raise Refusal(f"Kubeflow at {self._host} did not {what}: {_why(error)}") from None


def _find_or_make(find: Callable[[], T | None], make: Callable[[], T]) -> T:
    if found := find():
        return found
    try:
        return make()
    except ApiException:
        if found := find():  # someone else was quicker
            return found
        raise


def _where(key: str, value: str) -> str:
    return json.dumps({"predicates": [{"operation": "EQUALS", "key": key, "stringValue": value}]})


def _why(error: ApiException | HTTPError) -> str:
    if isinstance(error, HTTPError):
        return f"{getattr(error, 'reason', error)}. Is the address right, and any port-forward up?"
    said = error.reason
    with suppress(ValueError, TypeError, AttributeError):
        body = json.loads(error.body)
        said = body.get("message") or body.get("error_message") or said
    hint = " Check --namespace and CDNET_KUBEFLOW_TOKEN." if error.status in (401, 403) else ""
    return f"{str(said).rstrip('.')} (HTTP {error.status}).{hint}"


def _failed_tasks(run: Any) -> str:
    tasks = (run.run_details and run.run_details.task_details) or []
    failed = sorted({task.display_name for task in tasks if task.state == "FAILED"})
    failed = [name for name in failed if not re.fullmatch(r"executor(\(\d+\))?", name)]  # Argo's steps within a task
    return f"Failed tasks: {examples(failed)}." if failed else ""
