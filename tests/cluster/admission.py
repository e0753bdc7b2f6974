"""The rules by which Kubeflow Trainer 2.3 admits a TrainJob of a torch runtime, which its Python types do not carry.

They are in its pkg/webhooks, in the jobset and torch plugins' Validate, and in the markers of trainjob_types.go.
"""

import re

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOMAIN_PREFIXED_PATH = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*/[A-Za-z0-9/\-._~%!$&'()*+,;=:]+"
_RESERVED = {"PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"}
_MOST_ITEMS = 128
_IMMUTABLE = ("runtimeRef", "trainer", "activeDeadlineSeconds", "runtimePatches")


def faults(job, old_job, runtime):
    """Yields each reason to refuse the job. `old_job` is None for a new job, and `runtime` is None if it is absent."""
    spec, name = job["spec"], job["metadata"]["name"]
    if runtime is None:
        yield "specified trainingRuntime must be created before the TrainJob is created"
        return
    if not re.fullmatch(rf"(?=[a-z]){_DNS_LABEL}", name):
        yield "metadata.name must match RFC 1035 DNS label format"
    if len(f"{name}-node-0-{spec['trainer']['numNodes'] - 1}-abcde") > 63:  # JobSet's rule, which is the stricter
        yield "the pods' names would have more than 63 characters"
    if spec["activeDeadlineSeconds"] < 1:
        yield "spec.activeDeadlineSeconds must be 1 or more"
    if len(spec["trainer"]["image"]) > 500:
        yield "spec.trainer.image may not be more than 500 bytes"
    variables = [variable["name"] for variable in spec["trainer"].get("env", [])]
    if _RESERVED & set(variables):
        yield "spec.trainer.env must not have reserved envs"
    if len(variables) > _MOST_ITEMS or len(set(variables)) < len(variables):
        yield "spec.trainer.env must have at most 128 items, and no name twice"
    for field in _IMMUTABLE if old_job else ():
        if spec.get(field) != old_job["spec"].get(field):
            yield f"spec.{field} is immutable"
    for patch in spec.get("runtimePatches", []):
        yield from _patch_faults(patch, runtime)


def _patch_faults(patch, runtime):
    if not re.fullmatch(_DOMAIN_PREFIXED_PATH, patch["manager"]):
        yield 'spec.runtimePatches.manager must be a domain-prefixed path (such as "acme.io/foo")'
    for job in patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]:
        if len(job["template"]["spec"]["template"]["spec"].get("tolerations", [])) > _MOST_ITEMS:
            yield "tolerations must have at most 128 items"
    existing = _containers(runtime["spec"])
    for (job, name), container in _containers(patch["trainingRuntimeSpec"]).items():
        if (job, name) not in existing:
            yield f"must not have container that doesn't exist in the runtime job {job}"
        elif name == "node" and container.get("env"):
            yield "must not have envs for the node container"


def _containers(runtime_spec):
    """Returns the containers, keyed by the replicated job's name and the container's."""
    return {
        (job["name"], container["name"]): container
        for job in runtime_spec["template"]["spec"]["replicatedJobs"]
        for container in job["template"]["spec"]["template"]["spec"].get("containers", [])
    }
