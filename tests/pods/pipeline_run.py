"""Plays Kubeflow Pipelines and Argo: runs a compiled pipeline's tasks as real pods, one at a time."""

import json
from collections import defaultdict
from graphlib import TopologicalSorter

from tests.cluster.control_plane import CORE
from tests.ops import driver
from tests.ops.workflow import Workflow
from tests.pods import argo
from tests.pods.node import log_of

ARTIFACTS = "artifacts"
"""The claim that stands for Kubeflow's bucket, to which its launcher would upload what a task writes under /minio."""


class TaskFailed(Exception):
    """Kubeflow Pipelines 2.17 does not retry a pod that has failed."""


class PipelineRun:
    """The run that was last submitted to `api`. If `only` names some tasks, the others are passed over.

    The methods that wait for pods are generators, which yield each time that they have looked.
    """

    def __init__(self, plane, api, artifacts, only=None):
        self._plane, self._api, self._artifacts, self._only = plane, api, artifacts, only
        uploaded = api.kept["pipeline_versions"][-1]["pipeline_spec"]
        self._spec = uploaded["pipeline_spec"]
        self._pod_specs = driver.pods_of(self._spec, uploaded["platform_spec"])
        self._attempts = {}
        self.pods, self.logs, self.outputs = {}, defaultdict(str), {}
        """Each task's last pod, its log, and what the task returned, by the task's name."""
        self._steps = self._run_dag(self._spec["root"], api.kept["runs"][-1]["runtime_config"]["parameters"], "")

    def advance(self):
        """Looks at the current pod, starts the next if that has ended, and tells the API."""
        try:
            next(self._steps)
        except StopIteration:
            self._api.states = ["SUCCEEDED"]
        except TaskFailed:
            self._api.states = ["FAILED"]
        self._api.workflow = Workflow()
        for path, attempt in self._attempts.items():
            self._api.workflow.attempt(path, *attempt)

    def terminate(self):
        self._api.states = ["CANCELED"]

    def _run_dag(self, component, given, prefix):
        inputs, tasks, returned = _with_defaults(component, given), component["dag"]["tasks"], {}
        order = TopologicalSorter({name: task.get("dependentTasks", []) for name, task in tasks.items()})
        for name in order.static_order():
            task = tasks[name]
            called = self._spec["components"][task["componentRef"]["name"]]
            sources = task["inputs"]["parameters"]
            arguments = {key: _resolve(source, inputs, returned) for key, source in sources.items()}
            if loop := task.get("parameterIterator"):
                for number, item in enumerate(arguments[loop["items"]["inputParameter"]]):
                    iteration = f"{prefix}{name}.iteration-iterations({number}:{number}).iteration-item."
                    yield from self._run_dag(called, arguments | {loop["itemInput"]: item}, iteration)
            elif self._only is None or name in self._only:
                returned[name] = yield from self._run_task(name, prefix + name, called, arguments)
            else:
                returned[name] = {"Output": ["passed over"]}  # one item, for any loop that follows

    def _run_task(self, name, path, component, arguments):
        folder = f"mlpipeline/{self._api.kept['runs'][-1]['run_id']}/{len(self._attempts)}"
        spec = self._pod_spec(component, _executor_input(component, arguments, folder))
        (self._artifacts / folder).mkdir(parents=True)
        (self._artifacts / folder).chmod(0o777)
        pod = self._plane.call("POST", f"{CORE}/pods", {"metadata": {"generateName": f"{name}-"}, "spec": spec})
        while pod["status"]["phase"] in ("Pending", "Running"):
            yield
            pod = self.pods[name] = self._plane.call("GET", f"{CORE}/pods/{pod['metadata']['name']}")
            log = log_of(self._plane, pod)
            self.logs[name] = log or ""
            self._attempts[path] = (pod["status"]["phase"], argo.message_of(pod), log)
        if pod["status"]["phase"] == "Failed":
            raise TaskFailed
        self.outputs[name] = json.loads((self._artifacts / folder / "output_metadata.json").read_text())
        return self.outputs[name].get("parameterValues", {})

    def _pod_spec(self, component, executor_input):
        spec = self._pod_specs[component["executorLabel"].removeprefix("exec-")]
        (main,) = spec["containers"]
        main = main | {"args": [argument.replace("{{$}}", json.dumps(executor_input)) for argument in main["args"]]}
        main["volumeMounts"] = [*main["volumeMounts"], {"name": ARTIFACTS, "mountPath": "/minio"}]
        volumes = [*spec["volumes"], {"name": ARTIFACTS, "persistentVolumeClaim": {"claimName": ARTIFACTS}}]
        return spec | {"containers": [main], "volumes": volumes}


def _with_defaults(component, given):
    declared = component["inputDefinitions"]["parameters"]
    return {name: each["defaultValue"] for name, each in declared.items() if "defaultValue" in each} | given


def _resolve(source, inputs, returned):
    match source:
        case {"runtimeValue": {"constant": value}}:
            return value
        case {"componentInputParameter": name}:
            return inputs[name]
        case {"taskOutputParameter": {"producerTask": task, "outputParameterKey": key}}:
            return returned[task][key]
    raise NotImplementedError(source)


def _executor_input(component, arguments, folder):
    """As `provisionOutputs` in Kubeflow's backend/src/v2/driver/driver.go."""
    declared = component.get("outputDefinitions", {})
    outputs = {"outputFile": f"/minio/{folder}/output_metadata.json", "artifacts": {}, "parameters": {}}
    for name, each in declared.get("artifacts", {}).items():
        artifact = {"name": name, "uri": f"minio://{folder}/{name}", "type": each["artifactType"]}
        outputs["artifacts"][name] = {"artifacts": [artifact]}
    for name in declared.get("parameters", {}):
        outputs["parameters"][name] = {"outputFile": f"/tmp/kfp/outputs/{name}"}
    return {"inputs": {"parameterValues": _with_defaults(component, arguments)}, "outputs": outputs}
