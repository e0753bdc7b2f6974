"""The Argo workflow behind a run, with nodes and pods named as Kubeflow's compiler and Argo name them."""

import base64
import gzip
import json
import zlib

NAME = "cdnet-tcga-lung-x7k2p"
_EXECUTOR = "metadata-1-0-retry-system-container-impl"
_STATES = {phase: phase.upper() for phase in ("Pending", "Running", "Succeeded", "Failed")} | {"Error": "FAILED"}


class Workflow:
    def __init__(self):
        self.nodes, self.logs = {}, {}
        self.message, self.is_compressed = "", False
        self.spec = {}

    def attempt(self, task, phase, message="", log=None):
        """Adds the next pod of a task, such as `cohort`. A pod that was deleted has no log.

        While a pod is pending, Argo's message is `REASON: MESSAGE` of a container that waits, or of the scheduler.
        For a failed pod it is the pod's own message, as after an eviction, or else `CONTAINER: REASON (exit code N)`.
        """
        path = f"{NAME}(0).root(0).{task}(0)"  # Kubeflow's default retries give every level an attempt's number.
        self._add(f"{NAME}(0).root-driver", "Retry", "Succeeded", "system-dag-driver")
        self._add(f"{NAME}(0).root", "Retry", phase, "root")
        self._add(f"{NAME}(0).root(0).{task}-driver", "Retry", "Succeeded", "system-container-driver")
        self._add(path.removesuffix("(0)"), "Retry", phase, "metadata-1-0-retry-system-container-executor")
        self._add(path, "DAG", phase, "metadata-1-0-retry-system-container-executor")
        retry = self._add(f"{path}.executor", "Retry", phase, _EXECUTOR)
        earlier = sum(node["name"].startswith(f"{retry['name']}(") for node in self.nodes.values())
        node = self._add(f"{retry['name']}({earlier})", "Pod", phase, _EXECUTOR)
        node |= {"message": message} if message else {}
        if log is not None:
            self.logs[f"{NAME}-{_EXECUTOR}-{node['id'].removeprefix(f'{NAME}-')}"] = log.encode()

    def terminate(self, task):
        """Ends the workflow as Kubeflow's Terminate does while a task runs."""
        self.spec["activeDeadlineSeconds"] = 0
        self.attempt(task, "Failed", "Step exceeded its deadline")

    def task_details(self):
        """Returns what the v2beta1 API tells of each node, which includes neither its message nor its pod."""
        return [{"display_name": node["displayName"], "state": _STATES[node["phase"]]} for node in self.nodes.values()]

    def manifest(self):
        nodes = dict(sorted(self.nodes.items()))
        packed = base64.b64encode(gzip.compress(json.dumps(nodes).encode())).decode()
        status = {"message": self.message} if self.message else {}
        if self.is_compressed:
            status["compressedNodes"] = packed
        elif nodes:
            status["nodes"] = nodes
        return json.dumps({"metadata": {"name": NAME, "namespace": "kubeflow"}, "spec": self.spec, "status": status})

    def _add(self, name, kind, phase, template):
        node = {"id": f"{NAME}-{zlib.crc32(name.encode())}", "name": name, "displayName": name.rpartition(".")[2]}
        node |= {"type": kind, "phase": phase, "templateName": template}
        self.nodes[node["id"]] = node | {"startedAt": f"2027-01-01T00:{len(self.nodes):02}:00Z"}
        return self.nodes[node["id"]]
