"""Plays Trainer and JobSet: each TrainJob becomes an Indexed Job and a headless Service, and ends with that Job."""

from tests.cluster.control_plane import BATCH, CORE
from tests.cluster.controller import FakeTrainJob


def reconcile(plane):
    for found in plane.jobs():
        job = FakeTrainJob(plane, found)
        reply = plane.request("GET", f"{BATCH}/jobs/{job.name}-node-0")
        if reply.status_code == 404:
            _start(
                plane, job, {"apiVersion": found["apiVersion"], "kind": "TrainJob", "name": job.name, "uid": job.uid}
            )
        elif reply.json()["metadata"]["ownerReferences"][0]["uid"] == job.uid:
            conditions = {condition["type"] for condition in reply.json()["status"].get("conditions", [])}
            if "Complete" in conditions:
                job.end()
            elif "Failed" in conditions:
                job.end("Failed", "FailedJobs")


def _start(plane, job, owner):
    metadata = {"name": job.name, "ownerReferences": [owner]}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": job.labels}
    # The garbage collector may not yet have deleted the Service of the last job of this name.
    if plane.request("GET", f"{CORE}/services/{job.name}").status_code == 404:
        plane.call("POST", f"{CORE}/services", {"metadata": metadata, "spec": service})
        metadata["name"] += "-node-0"
        plane.call("POST", f"{BATCH}/jobs", {"metadata": metadata, "spec": job.job_spec()})
