"""Checks of what a run must reach: its store, its slides and the cluster."""

import uuid
from collections.abc import Sequence

from cdnet.cluster import trainjob
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.executors.slurm import executor
from cdnet.graph.run import Run
from cdnet.planning.request import Request, new_plan
from cdnet.slide_io import inventory
from cdnet.stages import tile
from cdnet.store.outputs import open_storage
from cdnet.wording import count

_SLIDES_TRIED = 3


def store(uri: str) -> str:
    """Writes, reads, lists and deletes an object, and checks that a second write does not replace it."""
    storage = open_storage(uri)
    folder = f"doctor-{uuid.uuid4().hex}"
    name = f"{folder}/probe"
    try:
        storage.create(name, b"first")
        storage.create(name, b"second")
        if storage.read(name) != b"first" or name not in storage.listing(folder):
            raise Refusal(f"{storage.uri()} does not keep what was first written to it, so runs cannot share it.")
        storage.delete([name])
    finally:
        storage.remove(folder)
    return f"{storage.uri()} can be written, read, listed and deleted from."


def slides(sources: Sequence[str], store: str, settings: Settings) -> str:
    """Lists all the slides, and tiles the first few without storing anything."""
    cohort = settings.cohort.model_copy(update={"regions": None, "masks": None})  # The first few may have none.
    settings = settings.model_copy(update={"cohort": cohort})
    files = inventory.find(sources, settings.storage)
    run = Run(new_plan(Request("tile", store, settings)), lambda _: None)
    run.plan.slides = inventory.take(files[:_SLIDES_TRIED], run, remember=False)
    tiled, failures = tile.tile_in_memory(run)
    total = count(len(files), "slide")
    if failures:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in failures.items())
        raise Refusal(f"Found {total} and tried the first {len(run.plan.slides)}. These fail: {reasons}.")
    tiles = count(sum(found.n_tiles for found in tiled), "tile")
    return f"{total}, with {tiles} on the first {len(tiled)}."


def cluster(namespace: str, account: str | None) -> str:
    """Checks the account's rights, and has the API server and Trainer validate a TrainJob without creating it."""
    from cdnet.cluster.api import KubernetesApi

    api = KubernetesApi(namespace, retries=0, account=account)
    who = f"In {namespace}, {account or 'this account'}"
    missing = api.missing_rights()
    if missing:
        raise Refusal(
            f"{who} may not {', '.join(missing)}. Check that the namespace and the account exist, "
            "and that cdnet's manifests/ folder was applied to them."
        )
    layout = trainjob.JobLayout(image="cdnet", nodes=1, gpus=1, volume="data", max_hours=1)
    api.create_job(trainjob.manifest("cdnet-doctor", layout, ["true"], seconds=60), dry=True)
    return f"{who} may run TrainJobs, and the cluster accepts cdnet's."


def slurm(settings: Settings) -> str:
    executor.check(settings.slurm)
    return "Slurm would accept the jobs. The other checks are of this machine, and not of the nodes."
