"""Plays Trainer's controller and the kubelet: makes each TrainJob's pods from its runtime, and reports their end."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.cluster.control_plane import CORE, NAMESPACE, TRAINER
from tests.servers import free_ports, wait_for


class FakeTrainJob:
    def __init__(self, plane, found):
        self.plane, self.spec, self.name = plane, found["spec"], found["metadata"]["name"]
        self.uid, self.path = found["metadata"]["uid"], f"{TRAINER}/trainjobs/{self.name}"
        self.pods, self.processes, self._readers = [], [], []

    def exists(self):
        return any(job["metadata"]["uid"] == self.uid for job in self.plane.jobs())

    def pod_spec(self):
        """Returns the pod spec of the Job that Trainer would create, after the API server has validated that Job."""
        runtime = self.plane.call("GET", f"{TRAINER}/trainingruntimes/{self.spec['runtimeRef']['name']}")
        (replicated,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
        spec, trainer = replicated["template"]["spec"], self.spec["trainer"]
        (container,) = (pod := spec["template"]["spec"])["containers"]
        container |= {"image": trainer["image"], "command": trainer["command"]}
        container |= {"resources": trainer["resourcesPerNode"], "env": trainer.get("env", [])}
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
        job = {"metadata": {"name": f"{self.name}-node-0"}, "spec": spec}
        self.plane.call("POST", f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs", job, dryRun="All")
        return pod

    def make_pods(self, phase="Running"):
        spec = self.pod_spec() | {"nodeName": "only"}
        for rank in range(self.spec["trainer"]["numNodes"]):
            metadata = {"generateName": f"{self.name}-node-0-{rank}-"}
            metadata["labels"] = {"jobset.sigs.k8s.io/jobset-name": self.name}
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
        """Runs each pod's own command and environment, with what Trainer adds to it."""
        self.make_pods()
        trainer, (port,) = self.spec["trainer"], free_ports(1)
        given = {name: value for name, value in os.environ.items() if not name.startswith("CDNET_")}
        given |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        given |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        given |= {variable["name"]: variable["value"] for variable in trainer.get("env", [])}
        given |= {"PET_NNODES": str(trainer["numNodes"]), "PET_NPROC_PER_NODE": str(trainer["numProcPerNode"])}
        given |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(port)}
        for rank, pod in enumerate(self.pods):
            (disk := scratch / pod).mkdir()
            environment = given | {"PET_NODE_RANK": str(rank), "TMPDIR": str(disk)}
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": disk}
            self.processes.append(subprocess.Popen(trainer["command"], env=environment, **options))
            self._readers.append(threading.Thread(target=self._copy_log, args=(rank,), daemon=True))
            self._readers[-1].start()
        return self

    def see_out(self):
        """Waits for the pods. If one fails, the others get SIGTERM and the job fails, as with a backoff limit of 0."""

        def ended():
            codes = [process.poll() for process in self.processes]
            return any(codes) or None not in codes

        wait_for(ended, 600)
        for rank, process in enumerate(self.processes):
            process.terminate()
            code = process.wait(120)
            self._readers[rank].join(60)
            self.exit(rank, 128 - code if code < 0 else code)
        failed = any(process.returncode for process in self.processes)
        self.end(*(("Failed", "FailedJobs") if failed else ()))

    def collect(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for pod in self.pods:
            self.plane.call("DELETE", f"{CORE}/pods/{pod}", gracePeriodSeconds=0)

    def _copy_log(self, rank):
        with self.processes[rank].stdout as output:
            for line in output:
                self.say(rank, line.rstrip("\n"))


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
