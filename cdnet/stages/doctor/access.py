"""Checks of what a run must reach: its store, its slides and the cluster."""

import uuid
from collections.abc import Sequence

from cdnet.cluster import trainjob
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.events import count
from cdnet.stages.planning import inventory
from cdnet.stages.planning.prepare import Request, new_plan
from cdnet.stages.runs.run import Run
from cdnet.stages.tiling import tile
from cdnet.store.outputs import open_objects

_SLIDES_TRIED = 3


def store(uri: str) -> str:
    objects, folder = open_objects(uri), f"doctor-{uuid.uuid4().hex}"
    name = f"{folder}/probe"
    try:
        objects.create(name, b"first")
        objects.create(name, b"second")
        if objects.read(name) != b"first" or name not in objects.listing(folder):
            raise Refusal(f"{objects.uri()} does not keep what was first written to it, so runs cannot share it.")
        objects.delete([name])
    finally:
        objects.remove(folder)
    return f"{objects.uri()} can be written, read, listed and deleted from."


def slides(sources: Sequence[str], store: str, settings: Settings) -> str:
    """Lists them all, and tiles the first few without storing anything: whole, since those may have no regions."""
    settings = settings.model_copy(update={"cohort": settings.cohort.model_copy(update={"regions": None})})
    files = inventory.find(sources, settings.storage)
    run = Run(new_plan(Request("tile", store, settings)), lambda _: None)
    run.plan.slides = inventory.take(files[:_SLIDES_TRIED], run, remember=False)
    tiled, failures = tile.rehearse(run)
    if failures:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in failures.items())
        raise Refusal(f"Of the first {len(run.plan.slides)} of {count(len(files), 'slide')}, these fail. {reasons}.")
    tiles = count(sum(found.n_tiles for found in tiled), "tile")
    return f"{count(len(files), 'slide')}, with {tiles} on the first {len(tiled)}."


def cluster(namespace: str, account: str | None) -> str:
    """The API server validates a TrainJob, and Trainer looks for its runtime, but none is created."""
    from cdnet.cluster.api import Api

    api = Api(namespace, retries=0, account=account)
    if missing := api.missing_rights():
        raise Refusal(f"In {namespace}, {account or 'this account'} may not {', '.join(missing)}. Apply the manifests.")
    layout = trainjob.Layout(image="cdnet", nodes=1, gpus=1, volume="data", max_hours=1)
    api.create_job(trainjob.manifest("cdnet-doctor", layout, ["true"], seconds=60), dry=True)
    return f"In {namespace}, {account or 'this account'} may run TrainJobs, and ours is valid."
