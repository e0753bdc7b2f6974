"""Seconds for every command, Python call, kind of task, page and pipeline step: the first time, and again.

    python -m benchmarks.entry_points [--slides SRC --labels SHEET]

Without a cohort of yours, it draws a small one (24 slides of 1 tile) and a large one (24 slides of 64). The network
is the tiny preset's, and the schedules are short. Commands, Python and the pipeline each start from an empty store.
A command's time includes its start. A page's is the server's time for it and its pictures, without a browser.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import measure
from benchmarks.cohorts import write_cohort
from benchmarks.soma import write_table
from cdnet.graph.run import Run
from tests.install.served import get, get_with_parts, serving

SHORT = {"pretrain.max_steps": 4, "mil.epochs": 2}
OPTIONS = "--preset=tiny", *(f"--set={key}={value}" for key, value in SHORT.items())

TASKS = {
    "ordinal": ["cohort.label_column=grade"],
    "regression": ["cohort.label_column=purity"],
    "survival": ["cohort.time_column=days", "cohort.event_column=died"],
}
PAGES = {
    "the cohort": (get_with_parts, ""),
    "a slide": (get_with_parts, "/slides/0"),
    "a square of the slide": (get, "/slides/0/layers/slide/0/0/0"),
    "its attention and top patches": (get_with_parts, "/slides/0/maps"),
    "the report": (get, "/report"),
    "the list of runs": (get_with_parts, "/../../runs"),
}

Row = tuple[str, float, float]


def timings(slides: Path, labels: Path, home: Path) -> Iterator[Row]:
    made: dict[str, str] = {}
    one, cohort = min(slides.iterdir()), ("--slides", slides, "--labels", labels)

    def twice(name: str, *arguments: object) -> Row:
        first, again = measure.python(*arguments), measure.python(*arguments)
        made.update(first.result if "--json" in arguments else {})
        return f"`{name}`", first.seconds, again.seconds

    def command(name: str, *arguments: object, store: str = "commands", settings: bool = True) -> Row:
        words = [*name.partition(",")[0].split(), *arguments, "--store", home / store, "--json"]
        return twice(f"cdnet {name}", "-m", "cdnet", *words, *OPTIONS * settings)

    def call(name: str, *arguments: object, store: str = "python") -> Row:
        options = {"store": str(home / store), "preset": "tiny", "settings": SHORT}
        return code(name, f"cdnet.{name}(*{list(map(str, arguments))}, **{options})")

    def code(name: str, text: str) -> Row:
        return twice(f"cdnet.{name}()", "-c", f"import cdnet; {text}")

    yield twice("cdnet --help", "-m", "cdnet", "--help")
    yield twice("cdnet settings", "-m", "cdnet", "settings")
    yield command("doctor", "--slides", slides)
    yield command("cohort", *cohort)
    yield command("run --dry-run", *cohort)
    yield command("tile", *cohort)
    yield command("pretrain", *cohort)
    encoder = made["encoder"]
    yield command("embed", *cohort, "--encoder", encoder)
    features = made["feature_set"]
    yield command("evaluate", "--features", features, "--labels", labels)
    model = made["model"]
    outcomes = random_outcomes(made["predictions"], home / "outcomes.csv")
    for kind, columns in TASKS.items():
        pairs = (f"--set={pair}" for pair in (f"task.kind={kind}", *columns))
        yield command(f"evaluate, {kind}", "--features", features, "--labels", outcomes, *pairs)
    yield command("study", *cohort, "--encoder", encoder, "--encoder", "vit@5x")
    yield command("predict, one new slide", "--slides", one, "--model", model, store="prediction")
    yield command("export", "--features", features, "--format", "trident", "--out", home / "exported")
    picture = "--encoder", encoder, "--slide", one, "--out", home / "attention.jpg"
    yield twice("cdnet attention", "-m", "cdnet", "attention", *picture)

    yield call("embed", slides, encoder)
    yield call("evaluate", features, labels)
    yield call("predict", model, one, store="python-prediction")
    yield code("load_encoder", f"cdnet.load_encoder({encoder!r})")
    corners = f"cdnet.read_features({features!r}, {one.stem!r}).xy"
    yield code("read_features", corners)
    yield code("read_tiles", f"[None for _ in cdnet.read_tiles({str(one)!r}, {corners})]")

    compiling = "--compile", home / "pipeline.yaml", "--image", "cdnet:benchmark"
    yield twice("tcga_lung.py --compile", "-m", "cdnet.pipelines.tcga_lung", *compiling)
    yield command("run", *cohort, store="pipeline")
    plans = sorted((home / "pipeline/runs").glob("*/plan.json"), key=lambda plan: plan.stat().st_mtime)
    first, again = (Run.open(str(plan), print).seconds() for plan in plans)
    yield from ((f"… of which {step}", seconds, again[step]) for step, seconds in first.items() if step != "cohort")
    yield from viewer_timings(home / "pipeline")
    for name in ("runs", "models", "gc"):
        yield command(name, store="pipeline", settings=False)


def random_outcomes(predictions: str, sheet: Path) -> Path:
    """Writes an outcome of each kind for each patient. Both sides of the split get every grade."""
    rows = pq.read_table(predictions).sort_by("split").to_pylist()
    patients = list(dict.fromkeys(row["patient_id"] for row in rows))
    draws = np.random.default_rng(0).random(len(patients))
    table = []
    for row in rows:
        number = patients.index(row["patient_id"])
        outcomes = 1 + number % 3, draws[number], round(30 + 2000 * draws[number]), int(number % 4 > 0)
        table.append((row["slide_id"], row["patient_id"], *outcomes))
    write_table(sheet, ("slide_id", "patient_id", "grade", "purity", "days", "died"), table)
    return sheet


def viewer_timings(store: Path) -> Iterator[Row]:
    def seconds(work: Callable[..., object], *arguments: object) -> float:
        start = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - start

    command = sys.executable, "-m", "cdnet", "view", "--store", store

    def start_and_stop() -> None:
        with serving(*command):
            pass

    yield "`cdnet view`, until it listens", seconds(start_and_stop), seconds(start_and_stop)
    with serving(*command) as address:
        for name, (fetch, path) in PAGES.items():
            yield f"… {name}", seconds(fetch, address + path), seconds(fetch, address + path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slides", type=Path, help="a folder of slides")
    parser.add_argument("--labels", type=Path)
    args, table = parser.parse_args(), dict[str, list[str]]()
    sizes = {"Yours": 0} if args.slides else {"Small": 1, "Large": 8}
    for across in sizes.values():
        with tempfile.TemporaryDirectory() as folder:
            home = Path(folder)
            if across:
                write_cohort(home, 24, across)
            for name, *seconds in timings(args.slides or home / "slides", args.labels or home / "labels.csv", home):
                table.setdefault(name, []).extend(f"{value:.2f}" for value in seconds)
                print(name, *table[name], file=sys.stderr)
    print(f"| | {' | '.join(f'{size} | again' for size in sizes)} |\n|---|{'--:|--:|' * len(sizes)}")
    print("\n".join(f"| {name} | {' | '.join(cells)} |" for name, cells in table.items()))


if __name__ == "__main__":
    main()
