"""Plays Trainer's controller and the kubelet: makes each TrainJob's pods from its runtime, and reports their end."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.cluster.control_plane import BATCH, CORE, TRAINER
from tests.servers import free_ports, wait_for


class FakeTrainJob:
    def __init__(self, plane, found):
        self.plane, self.spec, self.name = plane, found["spec"], found["metadata"]["name"]
        self.uid, self.path = found["metadata"]["uid"], f"{TRAINER}/trainjobs/{self.name}"
        self.labels = {"jobset.sigs.k8s.io/jobset-name": self.name}
        self.pods = []

    def exists(self):
        return any(job["metadata"]["uid"] == self.uid for job in self.plane.jobs())

    def job_spec(self):
        """Returns the spec of the Job that Trainer and JobSet would create."""
        runtime = self.plane.call("GET", f"{TRAINER}/trainingruntimes/{self.spec['runtimeRef']['name']}")
        (replicated,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
        spec, trainer = replicated["template"]["spec"], self.spec["trainer"]
        (container,) = (pod := spec["template"]["spec"])["containers"]
        container |= {"image": trainer["image"], "command": trainer["command"]}
        container |= {"resources": trainer["resourcesPerNode"], "env": self._variables()}
        for patch in self.spec.get("runtimePatches", []):
            (patched,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
            assert patched["name"] == replicated["name"]
            # A strategic merge: maps and lists with keys are merged, and the list of tolerations is replaced.
            more = patched["template"]["spec"]["template"]["spec"]
            pod["volumes"] += more.get("volumes", [])
            pod["nodeSelector"] = pod.get("nodeSelector", {}) | more.get("nodeSelector", {})
            pod["tolerations"] = more.get("tolerations", pod.get("tolerations", []))
            for changed in more.get("containers", []):
                assert changed["name"] == container["name"]
                container["volumeMounts"] += changed["volumeMounts"]
        pod["subdomain"] = self.name
        spec["template"]["metadata"]["labels"] = self.labels
        nodes = trainer["numNodes"]
        return spec | {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}

    def pod_spec(self):
        """Returns the spec of that Job's pods, after the API server has validated the Job."""
        job = {"metadata": {"name": f"{self.name}-node-0"}, "spec": self.job_spec()}
        self.plane.call("POST", f"{BATCH}/jobs", job, dryRun="All")
        return job["spec"]["template"]["spec"]

    def _variables(self):
        """Returns the job's own variables, and those that Trainer's torch plugin adds."""
        trainer = self.spec["trainer"]
        layout = {"NNODES": trainer["numNodes"], "NPROC_PER_NODE": trainer["numProcPerNode"]}
        layout |= {"MASTER_ADDR": f"{self.name}-node-0-0.{self.name}", "MASTER_PORT": 29500}
        index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
        added = [{"name": f"PET_{name}", "value": str(value)} for name, value in layout.items()]
        return [*trainer.get("env", []), *added, {"name": "PET_NODE_RANK", "valueFrom": index}]

    def make_pods(self, phase="Running"):
        spec = self.pod_spec() | {"nodeName": "only"}
        for rank in range(self.spec["trainer"]["numNodes"]):
            metadata = {"generateName": f"{self.name}-node-0-{rank}-", "labels": self.labels}
            made = self.plane.call("POST", f"{CORE}/pods", {"metadata": metadata, "spec": spec})
            self.pods.append(made["metadata"]["name"])
            self.set_status(rank, phase=phase)
        return self

    def set_status(self, rank, **status):
        self.plane.call("PATCH", f"{CORE}/pods/{self.pods[rank]}/status", {"status": status})

    def say(self, rank, *lines):
        for line in lines:
            self.plane.write_log(self.pods[rank], line)

    def exit(self, rank, code, reason="Error"):
        state = {"terminated": {"exitCode": code, "reason": reason if code else "Completed"}}
        container = {"name": "node", "image": "i", "imageID": "", "ready": False, "restartCount": 0, "state": state}
        self.set_status(rank, phase="Failed" if code else "Succeeded", containerStatuses=[container])

    def disrupt(self, rank, reason, message):
        """Ends a pod as the kubelet does if its machine shuts down (Terminated) or is short of a resource (Evicted)."""
        condition = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet", "message": message}
        self.exit(rank, 137)
        self.set_status(rank, reason=reason, message=message, conditions=[condition])
        self.end("Failed", "FailedJobs")

    def end(self, kind="Complete", reason="AllJobsCompleted"):
        condition = {"type": kind, "status": "True", "reason": reason, "message": "as the controller says"}
        status = {"conditions": [condition | {"lastTransitionTime": "2027-01-01T00:00:00Z"}]}
        reply = self.plane.request("PATCH", f"{self.path}/status", {"status": status})
        assert reply.status_code in (200, 404), reply.text

    def execute(self, scratch):
        """Runs the command of a job with one node, with its pod's variables, and reports how it ended."""
        self.make_pods()
        given = {name: value for name, value in os.environ.items() if not name.startswith("CDNET_")}
        given |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(scratch)}
        given |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        given |= {variable["name"]: variable.get("value") for variable in self._variables()}
        given |= {"PET_NODE_RANK": "0", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(*free_ports(1))}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": scratch}
        done = subprocess.run(self.spec["trainer"]["command"], env=given, timeout=600, **options)
        self.say(0, *done.stdout.splitlines())
        self.exit(0, done.returncode)
        self.end(*(("Failed", "FailedJobs") if done.returncode else ()))

    def collect(self):
        for pod in self.pods:
            self.plane.request("DELETE", f"{CORE}/pods/{pod}", gracePeriodSeconds=0)


@contextmanager
def controlling(plane, *plays):
    """Each TrainJob that appears gets the next of `plays`, and must be deleted after it. Yields the list of jobs."""
    jobs, over = [], threading.Event()

    def control():
        for play in plays:
            if (found := wait_for(lambda: plane.jobs() or over.is_set())) is True:
                return
            job = FakeTrainJob(plane, *found)
            jobs.append(job)
            try:
                play(job)
                wait_for(lambda job=job: not job.exists())
            finally:
                if job.exists():  # so that the launcher does not wait for a play that broke
                    plane.request("DELETE", job.path)
                job.collect()

    with ThreadPoolExecutor(1) as pool:
        controller = pool.submit(control)
        try:
            yield jobs
        finally:
            over.set()
            controller.result()
    assert len(jobs) == len(plays)
    assert not plane.jobs()
