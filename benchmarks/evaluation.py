"""How `cdnet evaluate`, `predict` and `export` grow from 1,000 to 10,000 slides, and what a second run costs.

    python -m benchmarks.evaluation
    python -m benchmarks.evaluation --slides 1000 --classes 3 --keep FOLDER

Bags are small and there is one epoch, so that what grows with the cohort is not hidden behind the training.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import cdnet
from benchmarks import measure
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.feature_set import FILE, FeatureSet, SlideEntry
from cdnet.config.pretrain import PretrainSettings
from cdnet.config.tiling import TilingSettings
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.store import tables
from cdnet.store.keys import digest, file_digest

WIDTH = 96
TILES = 12
SLIDES_PER_SITE = 25


def write_cohort(home: Path, slides: int, classes: int, encoder: StoredEncoder) -> None:
    """Writes a feature set and its sheet, with four patients per five slides and weak signals of site and class."""
    rng = np.random.default_rng(0)
    members = []
    sheet = ["slide_id,patient_id,site,label"]
    (home / "bags").mkdir(parents=True)
    stains = rng.normal(0, 0.3, (slides // SLIDES_PER_SITE + 1, WIDTH))
    schema = tables.features(WIDTH, encoder.content)
    for number in range(slides):
        name = f"S{number:06}"
        patient = number * 4 // 5
        site = patient % len(stains)
        label = int(digest(patient), 16) % classes
        bag = (rng.normal(0, 1, (TILES, WIDTH)) + stains[site] + 0.6 * (np.arange(WIDTH) == label)).astype(np.float32)
        places = [[name] * TILES, 896 * np.arange(TILES), [0] * TILES, [896] * TILES]
        file = home / f"bags/{name}.parquet"
        pq.write_table(pa.table([*places, pa.FixedSizeListArray.from_arrays(bag.ravel(), WIDTH)], schema=schema), file)
        content = file_digest(file)
        members.append(SlideEntry(slide_id=name, slide=content, mpp=0.5, file=str(file), rows=TILES, content=content))
        sheet.append(f"{name},P{patient:06},H{site},class{label}")
    known = {"status": "ok", "mpp": 0.5, "mpp_source": "metadata", "n_tiles": TILES}
    table = pa.Table.from_pylist([known | {"slide_id": member.slide_id} for member in members], tables.SLIDES)
    pq.write_table(table, home / "slides.parquet")
    listed = FeatureSet(encoder=encoder, tiling=TilingSettings(), slides="slides.parquet", members=members)
    (home / FILE).write_bytes(listed.dump())
    (home / "labels.csv").write_text("\n".join(sheet))


def timed(title: str, *arguments: object) -> dict:
    cost = measure.cdnet(*arguments, "--json")
    print(
        f"| {title} | {cost.seconds:.1f} | {cost.cpu_seconds:.1f} | {cost.megabytes:,.0f} | {cost.open_files} |",
        flush=True,
    )
    return cost.result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--slides", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="A folder to leave the cohorts and stores in.")
    options = parser.parse_args()
    print("| Command | Seconds | CPU seconds | Peak MB | Open files |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        if not (root / "encoder").exists():
            part = describe_trained(PretrainSettings(size="tiny", encoder="vit@5x"))
            cdnet.save_encoder(Encoder([part], [part.build()]), root / "encoder")
        for slides in options.slides:
            home = root / f"{slides}-{options.classes}"
            if not home.exists():
                write_cohort(home, slides, options.classes, StoredEncoder.at(str(root / "encoder")))
            given = ("--features", home, "--labels", home / "labels.csv", "--store", tempfile.mkdtemp(dir=root))
            for turn in ("", ", again"):
                result = timed(f"evaluate, {slides:,} slides{turn}", "evaluate", *given, "--set=mil.epochs=1")
            for turn in ("", ", again"):
                model = ("--model", result["model"], "--set=predict.heatmaps=false")
                timed(f"predict, {slides:,} slides{turn}", "predict", *given, *model)
            out = tempfile.mkdtemp(dir=root)
            timed(f"export, {slides:,} slides", "export", *given[:2], "--format=trident", "--out", out)
            given = ("--features", out, *given[2:4], "--store", tempfile.mkdtemp(dir=root))
            timed(f"evaluate, {slides:,} exported slides", "evaluate", *given, "--set=mil.epochs=1")
            print(f"| The report is {Path(result['report']).stat().st_size / 1e6:.2f} MB | | | | |")


if __name__ == "__main__":
    main()
