"""Starts a real one-node Kubernetes with cdnet's manifests, and ends it whatever happens."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.cluster.control_plane import CORE, ControlPlane, install, webhook
from tests.pods import images
from tests.servers import program, wait_for

CORES = 8
"""What the scheduler has to give. The pods share the machine's real cores."""
PATH = "/api/v1/nodes/one-node"
_ADDRESS = "10.96.0.1"
_DISK_GB = 50
"""Two training pods ask for 20 GB each, though they do not use it."""
_PROGRAMS = ("kubelet", "etcd", "containerd", "catatonit", "runc", "coredns", "ip")


@contextmanager
def one_node(folder):
    """Yields the control plane. Meanwhile this thread, and any that it starts, can reach only the node's network."""
    if reason := _why_not(folder):
        pytest.skip(f"real pods need {reason}")
    search_path = os.pathsep.join([*(str(Path(program(name)).parent) for name in _PROGRAMS), os.environ["PATH"]])
    plugins = Path(program("host-local")).parent
    plane = ControlPlane(folder, f"https://{_ADDRESS}")
    images.write_images(folder / "images")
    (folder / "container.json").write_text(json.dumps(images.container_defaults()))

    command = ["bash", Path(__file__).with_name("one_node.sh"), _ADDRESS, str(CORES), plugins]
    options = {"cwd": folder, "env": {"PATH": search_path, "HOME": folder}, "text": True, "start_new_session": True}
    with ExitStack() as stack:
        # Leaving this closes the script's input and waits for it. The input also closes if this process is killed.
        script = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        )
        network = script.stdout.readline().strip()
        assert network, f"The node did not start. Its logs are in {folder / 'log'}."
        stack.enter_context(_inside(network))
        wait_for(plane.is_ready, pause=0.2)
        install(plane)
        (folder / "installed").touch()
        stack.enter_context(webhook(plane))
        _set_up_namespace(plane)
        wait_for(lambda: _takes_pods(plane), pause=0.2)
        yield plane


def add_volume(plane, name, folder):
    """Offers the folder to pods as a claim, since the `restricted` standard allows them no path of the node's."""
    os.chown(folder, images.USER, images.USER)
    both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = both | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder), "type": "Directory"}}
    claim = both | {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    plane.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume})
    plane.call("POST", f"{CORE}/persistentvolumeclaims", {"metadata": {"name": name}, "spec": claim})
    wait_for(lambda: plane.call("GET", f"{CORE}/persistentvolumeclaims/{name}")["status"]["phase"] == "Bound")


def log_of(plane, pod):
    """Returns the pod's log, or None if the kubelet has none."""
    reply = plane.request("GET", f"{CORE}/pods/{pod['metadata']['name']}/log")
    return reply.text if reply.ok else None


def _why_not(folder):
    if sys.platform != "linux" or os.geteuid():
        return "root on Linux"
    if not os.access("/sys/fs/cgroup/memory/cgroup.procs", os.W_OK):
        return "cgroup v1, mounted for writing"
    probe = ["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--mount-proc", "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        return "the right to make namespaces"
    if shutil.disk_usage(folder).total < _DISK_GB * 1e9:
        return f"a temporary folder on a disk of {_DISK_GB} GB or more"
    return None


@contextmanager
def _inside(network):
    def enter(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"Cannot enter {namespace.name}")

    with Path("/proc/thread-self/ns/net").open("rb") as outside, Path(network).open("rb") as inside:
        enter(inside)
        try:
            yield
        finally:
            enter(outside)


def _set_up_namespace(plane):
    """cdnet sets no memory limit. Like many a namespace, this one gives each container a default."""
    plane.call("PATCH", CORE, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}})
    plane.call("POST", f"{CORE}/serviceaccounts", {"metadata": {"name": "pipeline-runner"}})
    limits = [{"type": "Container", "default": {"memory": "1Gi"}}]
    plane.call("POST", f"{CORE}/limitranges", {"metadata": {"name": "memory"}, "spec": {"limits": limits}})


def _takes_pods(plane):
    reply = plane.request("GET", PATH)
    return reply.ok and not reply.json()["spec"].get("taints")
