"""Checks of this machine: its GPUs, its decoders and its disks."""

import shutil
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch

from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.geometry import TILE_MPP, TILE_PX
from cdnet.hardware import count_gpus
from cdnet.models import gpu
from cdnet.operations.demo import CLASSES, draw_tissue
from cdnet.parallel import usable_cores
from cdnet.slides.gpu.decoding import FEWEST_TILES
from cdnet.slides.gpu.masks import gpu_backend
from cdnet.slides.jobs import ReadJob, TileBatch
from cdnet.slides.readers.base import same_picture
from cdnet.slides.stream import stream_tiles
from cdnet.slides.tiff import JPEG, JPEG2000_RGB
from cdnet.wording import count

_CODECS: dict[str, tuple[int, dict[str, Any]]] = {
    "JPEG": (JPEG, {"level": 95}),
    "JPEG 2000": (JPEG2000_RGB, {"level": 50, "codecformat": "j2k"}),
}
_MIN_SHM_GB = 1


def gpus(needed: int) -> str:
    """Runs a small computation on each GPU, and describes them."""
    found = count_gpus()
    cores = count(usable_cores(), "core")
    if found < needed:
        raise Refusal(f"PyTorch {torch.__version__} sees {count(found, 'GPU')}, not {needed}. Check the driver.")
    if not found:
        warnings.warn("Full-size pre-training needs a GPU; a published --encoder does not.", stacklevel=1)
        return f"None; {cores}."
    kinds = Counter[str]()
    for index in range(found):
        device = torch.device("cuda", index)
        torch.ones(8, 8, device=device).square().sum().item()
        properties = torch.cuda.get_device_properties(device)
        kinds[f"{properties.name} of {properties.total_memory / 2**30:.0f} GiB"] += 1
        # Each of these warns if this GPU has to take a slower path.
        gpu.training_precision(device)
        gpu.can_compile(device)
    if found > 1 and shutil.disk_usage("/dev/shm").total < _MIN_SHM_GB * 1e9:
        raise Refusal(f"/dev/shm is under {_MIN_SHM_GB} GB, too small to train on several GPUs. Mount a larger one.")
    described = ", ".join(f"{number} × {kind}" for kind, number in kinds.items())
    return f"{described}; {cores}."


def decoders(settings: Settings) -> str:
    """Reads a drawn slide of each codec as a run would, and compares the pixels with the drawing."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not gpu_backend():
        warnings.warn("cuCIM is missing, so the CPU finds the tissue. Install the cuda13 extra.", stacklevel=1)
    picture = draw_tissue(CLASSES[0], np.zeros((2, 3)), np.random.default_rng(0))[:TILE_PX, :TILE_PX]
    n_tiles = FEWEST_TILES if device == "cuda" else 1
    corners = np.zeros((n_tiles, 2), np.int64)
    codecs = list(_CODECS)
    readers = []
    is_right = True
    with tempfile.TemporaryDirectory() as folder:
        jobs = [ReadJob(_write_slide(folder, picture, codec), corners, TILE_PX) for codec in codecs]
        for item in stream_tiles(jobs, settings.reading, n_tiles, device):
            codec = codecs[item.job]
            if isinstance(item, TileBatch):
                tiles = item.pixels.permute(0, 2, 3, 1).cpu().numpy()
                is_right = is_right and all(same_picture(tile, picture) for tile in tiles)
            elif item.error or item.damaged:
                raise Refusal(f"A {codec} slide cannot be read: {item.error or 'its tiles do not decode'}.")
            elif not is_right:
                raise Refusal(f"A {codec} slide that {item.reader} decodes for {device} has wrong pixels.")
            else:
                readers.append(f"{codec} by {item.reader}")
    return f"{', '.join(readers)}."


def scratch(settings: Settings) -> str:
    """Checks that $TMPDIR has room for the copies of remote slides."""
    folder = tempfile.gettempdir()
    free_gb = shutil.disk_usage(folder).free / 1e9
    if free_gb < settings.storage.slide_cache_gb:
        warnings.warn("Slides and packs from a bucket need more room: set TMPDIR to a larger disk.", stacklevel=1)
    return f"{free_gb:,.0f} GB free in {folder}."


def _write_slide(folder: str, picture: np.ndarray, codec: str) -> str:
    path = Path(folder, f"{codec}.svs")
    compression, options = _CODECS[codec]
    tifffile.imwrite(
        path,
        picture,
        photometric="rgb",
        tile=(256, 256),
        compression=compression,
        compressionargs=options,
        description=f"Aperio Image Library v12\r\n|MPP = {TILE_MPP}",
        metadata=None,
    )
    return str(path)
