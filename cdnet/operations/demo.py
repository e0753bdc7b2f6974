"""A drawn cohort whose classes differ in how the nuclei are arranged, and not in colour.

Every slide is made of clusters of the same nuclei. In one class a cluster is a ring, like a gland; in
the other its nuclei lie scattered. Stain varies from patient to patient, whatever the class.

Pre-training learns by telling tiles apart, and it collapses if they all look alike. So each of the demo's slides
has four kinds of stroma, one in each tile.
"""

import csv
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from cdnet.errors import Refusal
from cdnet.geometry import TILE_MPP, TILE_PX
from cdnet.slides.discover import STORE_MARKER
from cdnet.store.keys import digest
from cdnet.store.outputs import Store
from cdnet.store.scratch import draft_folder

VERSION = 2
CLASSES = ("glandular", "diffuse")
PATIENTS = 50

_GLASS, _STROMA, _NUCLEUS = np.array([[243, 242, 243], [226, 160, 196], [78, 44, 128]])
_CLUSTER_PX, _NUCLEI = 128, 16

PLAIN_STROMA = np.broadcast_to(_STROMA, (2, 2, 3))
VARIED_STROMA = np.array([[_STROMA, [232, 198, 218]], [[214, 118, 160], [186, 156, 208]]])
"""The colour of the stroma in each of a slide's 2 × 2 tiles: ordinary, loose, dense and myxoid."""


def demo_cohort(uri: str) -> str:
    """A folder with `slides/` and `labels.csv`, drawn once for each store."""
    store = Store(uri)
    store.storage.create(f"demo/{STORE_MARKER}", b"")
    return store.ensure("demo", digest(VERSION, PATIENTS), partial(draw_cohort, stroma=VARIED_STROMA))[0].uri()


def write_sample(folder: Path) -> None:
    """Writes the same cohort into a user's folder."""
    for name in ("slides", "labels.csv"):
        if (folder / name).exists():
            raise Refusal(f"{folder} already holds {name}. Give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    with draft_folder(folder) as draft:
        draw_cohort(draft, PATIENTS, stroma=VARIED_STROMA)
        for path in sorted(draft.iterdir()):
            path.rename(folder / path.name)


def draw_cohort(folder: Path, patients: int = PATIENTS, seed: int = 0, stroma: np.ndarray = PLAIN_STROMA) -> None:
    (folder / "slides").mkdir(parents=True)
    rows = [
        (f"D{patient:02}-{number}", f"D{patient:02}", CLASSES[patient % 2])
        for patient in range(patients)
        for number in range(1, 3 if patient % 7 == 0 else 2)
    ]

    def draw(at: int) -> None:
        slide_id, patient, label = rows[at]
        stain = np.random.default_rng([seed, 0, int(patient[1:])]).normal(0, 5, (2, 3))
        tissue = draw_tissue(label, stain, np.random.default_rng([seed, 1, at]), stroma)
        _write_slide(folder / "slides" / f"{slide_id}.svs", tissue)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(draw, range(len(rows))))
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as sheet:
        csv.writer(sheet).writerows([("slide_id", "patient_id", "label"), *rows])


def draw_tissue(
    label: str, stain: np.ndarray, rng: np.random.Generator, stroma: np.ndarray = PLAIN_STROMA
) -> np.ndarray:
    """2 × 2 tiles of RGB. `stain`, (2, 3), shifts the colours of the stroma and of the nuclei."""
    import cv2

    side = 2 * TILE_PX
    grain = rng.normal(0, 7, (side // 12, side // 12, 1))
    fibres = cv2.resize(stroma.astype(float), grain.shape[:2], interpolation=cv2.INTER_NEAREST) + stain[0] + grain
    image = cv2.resize(fibres.clip(0, 255).astype(np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)
    for corner in np.ndindex(side // _CLUSTER_PX, side // _CLUSTER_PX):
        if label == CLASSES[0]:
            turns = 2 * np.pi * (np.arange(_NUCLEI) + rng.random()) / _NUCLEI
            places = rng.uniform(36, 42) * np.stack([np.cos(turns), np.sin(turns)], 1) + rng.uniform(50, 78, 2)
        else:
            cells = np.array(list(np.ndindex(4, 4)))
            places = (cells + rng.uniform(0.2, 0.8, cells.shape)) * _CLUSTER_PX / 4
        shades, tilts = _NUCLEUS + stain[1] + rng.normal(0, 8, (_NUCLEI, 1)), rng.uniform(0, 180, _NUCLEI)
        for (x, y), shade, tilt in zip(places + np.multiply(corner, _CLUSTER_PX), shades, tilts, strict=True):
            cv2.ellipse(image, ((x, y), (15, 11), tilt), shade.tolist(), cv2.FILLED, cv2.LINE_AA)
    return image


def _write_slide(path: Path, tissue: np.ndarray) -> None:
    import cv2
    import tifffile

    level = cv2.copyMakeBorder(tissue, TILE_PX, TILE_PX, TILE_PX, TILE_PX, cv2.BORDER_CONSTANT, value=_GLASS.tolist())
    header = f"Aperio Image Library v12\r\n{level.shape[1]}x{level.shape[0]} (256x256)|AppMag = 20|MPP = {TILE_MPP}"
    with tifffile.TiffWriter(path) as slide:
        for _ in range(3):
            slide.write(level, tile=(256, 256), compression="jpeg", description=header, metadata=None, maxworkers=1)
            level = cv2.resize(level, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
