"""The node's images. cdnet's would be gigabytes, so it is nearly empty, and the machine's files are mounted into it."""

import compileall
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.servers import program

IMAGE = "localhost/cdnet:1"
USER = 1000
_NO_METADATA_SERVER = ("NO_GCE_CHECK", "GCE_METADATA_HOST", "GCE_METADATA_IP", "AWS_EC2_METADATA_DISABLED")
_ROOT = Path(__file__).parents[2]
_PACKAGES = ("cdnet", "components", "pipelines")


def write_images(folder):
    folder.mkdir()
    pause = {"catatonit": Path(program("catatonit")).read_bytes()}
    _write_image(folder / "pause.tar", "localhost/pause:1", pause, {"Cmd": ["/catatonit", "-P"]})

    files = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    files |= {"tmp": 0o1777, "home/cdnet": 0o777, "etc/passwd": f"cdnet:x:{USER}:{USER}::/home/cdnet:/bin/sh".encode()}
    files["src/sitecustomize.py"] = Path(__file__).with_name("hooks.py").read_bytes()
    variables = ["PATH=/opt/cdnet/bin:/usr/bin", "PYTHONPATH=/src", "PYTHONUNBUFFERED=1"]
    variables += [f"{name}={os.environ[name]}" for name in _NO_METADATA_SERVER]
    config = {"User": str(USER), "WorkingDir": "/home/cdnet", "Env": variables}  # as in the Dockerfile
    _write_image(folder / "cdnet.tar", IMAGE, files, config)


def container_defaults():
    """Returns containerd's defaults for a container, with the machine's programs and this checkout added, read-only."""
    spec = json.loads(subprocess.check_output([program("ctr"), "oci", "spec"]))
    del spec["process"]["rlimits"]  # as containerd does for Kubernetes
    sources = {"/usr": "/usr", sys.base_prefix: sys.base_prefix, "/opt/cdnet": sys.prefix}
    for name in _PACKAGES:
        compileall.compile_dir(_ROOT / name, quiet=1)  # or else every pod would compile it
        sources[f"/src/{name}"] = str(_ROOT / name)
    for destination, source in sources.items():
        spec["mounts"].append({"destination": destination, "source": source, "type": "bind", "options": ["bind", "ro"]})
    return spec


def _write_image(path, name, files, config):
    layer = _tar(files)
    described = {"architecture": "amd64", "os": "linux", "config": config}
    described["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    documents = {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(described).encode()}
    path.write_bytes(_tar(documents | {"layer.tar": layer}))


def _tar(files):
    """Each value is a file's bytes, a link's target or a folder's mode."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, value in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(value, bytes):
                entry.size, entry.mode = len(value), 0o755
            elif isinstance(value, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, value
            else:
                entry.type, entry.mode = tarfile.DIRTYPE, value
            archive.addfile(entry, io.BytesIO(value) if entry.size else None)
    return buffer.getvalue()
