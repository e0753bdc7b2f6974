"""The formats that today's code writes, and the format of a stored file."""

import importlib
import json
import pkgutil
from functools import cache

import h5py
import pyarrow.parquet as pq
from PIL import Image
from safetensors import safe_open

import cdnet
from cdnet import checkpoints
from cdnet.cluster import schedules
from cdnet.exchange import hdf5
from cdnet.mil import classifier_file, reference
from cdnet.mil.networks import NETWORKS
from cdnet.models import folder
from cdnet.pretrain import health, packs
from cdnet.slides import mask
from cdnet.store import edits, records, tables

OWN_VERSIONS = {
    schedules: {"cdnet schedule": schedules.Choices.model_fields["version"].default},
    hdf5: {"export": hdf5.VERSION},
    classifier_file: {f"classifier {name}": classifier_file.VERSION for name in (*NETWORKS, "mean_pooling")},
    reference: {"reference": reference.VERSION},
    folder: {"cdnet-encoder": folder.VERSION},
    checkpoints: {"cdnet-checkpoint": checkpoints.VERSION},
    health: {"cdnet-health": health.VERSION},
    packs: {"cdnet-pack": packs.VERSION},
    tables: {f"table {name}": version for name, version in tables.VERSIONS.items()},
    mask: {"mask": mask.VERSION},
    edits: {"edits": edits.VERSION},
    records: {},
}
"""By the module that checks the version: the formats that are not a `Record`."""


@cache
def modules():
    """Those that may store something. The others need a GPU, or take long to import."""
    names = (found.name for found in pkgutil.walk_packages(cdnet.__path__, "cdnet."))
    return [importlib.import_module(name) for name in names if _stores(name)]


def _stores(name):
    source = importlib.util.find_spec(name).loader.get_source(name)
    return name != "cdnet.errors" and ("check_version" in source or "FORMAT" in source)


@cache
def record_kinds():
    found = (value for module in modules() for value in vars(module).values() if isinstance(value, type))
    return {kind.FORMAT: kind for kind in found if issubclass(kind, records.Record) and hasattr(kind, "FORMAT")}


def written_today():
    own = {pair for formats in OWN_VERSIONS.values() for pair in formats.items()}
    return own | {(name, kind.VERSION) for name, kind in record_kinds().items()}


def format_of(path):
    """Its name and version, told without our readers. None for a picture, a page or another tool's file."""
    if path.suffix == ".json" or (path.parent.name == "fingerprints" and not path.read_bytes().isdigit()):
        fields = json.loads(path.read_bytes())
        return (fields["format"], fields["version"]) if "format" in fields else None
    if path.suffix == ".parquet":
        about = {key.decode(): value.decode() for key, value in pq.read_schema(path).metadata.items()}
        if "cdnet.table" in about:
            return f"table {about['cdnet.table']}", int(about["cdnet.version"])
        return about["format"], int(about["version"])
    if path.suffix == ".geojson" and path.parent.parent.name == "edits":
        return "edits", json.loads(path.read_bytes())["cdnet"]["version"]
    if path.name == "mask.png":
        with Image.open(path) as image:
            return "mask", int(image.info["cdnet.version"])
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return "export", int(file.attrs["cdnet_version"])
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            about = file.metadata() or {}
        if "version" in about:
            return about.get("format", path.stem), int(about["version"])
        if "cdnet" in about or path.stem == "classifier":
            about = json.loads(about.get("cdnet", '{"classifier": "dsmil", "version": 1}'))
            name = about.get("classifier") or (about["networks"] or [["mean_pooling"]])[0][0]
            return f"classifier {name}", about["version"]
    return None
