"""Running the command as a user does, and reading what it wrote."""

import csv
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq

from tests import forked

QUICK = (
    "--preset",
    "tiny",
    "--set",
    "pretrain.encoder=cdnet",
    "--set",
    "pretrain.max_steps=4",
    "--set",
    "mil.epochs=5",
)


def command(*args):
    return [sys.executable, "-m", "cdnet", *map(str, args)]


def attempt(*args, cwd=None, new_interpreter=False):
    """A forked process is seconds quicker than a new interpreter, but it cannot show a fault in the imports."""
    if new_interpreter:
        return subprocess.run(command(*args), capture_output=True, text=True, timeout=900, cwd=cwd)
    return forked.run(forked.command, *args, cwd=cwd)


def cdnet(*args, **options):
    done = attempt(*args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}


def refused(*args, **options):
    done = attempt(*args, **options)
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def model_in_use(store, project=None):
    from cdnet.promotion.registry import find_registry

    registry = find_registry(store, project)
    return registry.uri(registry.succession[-1])


def run_stages(run, *stages):
    """Runs just these stages. The run ends with its last stage."""
    from cdnet.executors.local import LocalExecutor

    LocalExecutor(run).execute(stages)


def rows(uri):
    return pq.read_table(uri).to_pylist()


def by_slide(uri):
    return {row["slide_id"]: row for row in rows(uri)}


def computed(result):
    return {stage: work["computed"] for stage, work in result["work"].items()}


def write_sheet(path, table):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(table)
    return path


def read_sheet(path):
    return list(csv.reader(path.read_text().splitlines()))


def write_bags(path, bags):
    ids = [name for name, bag in bags.items() for _ in bag]
    pq.write_table(
        pa.table({"slide_id": ids, "features": [row.tolist() for bag in bags.values() for row in bag]}), path
    )
    return path
