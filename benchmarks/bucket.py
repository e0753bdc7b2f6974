"""The bytes that tiling fetches of each slide in a bucket, against the tests' emulator.

python -m benchmarks.bucket SLIDE...
"""

import argparse
import os
from pathlib import Path

from benchmarks import measure
from tests.buckets import Service


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", type=Path, nargs="+")
    paths, service = parser.parse_args().slides, Service()
    root, environment = service.bucket(), os.environ | {"STORAGE_EMULATOR_HOST": service.url}
    for path in paths:
        uri = service.upload(path, f"{root}/slides/{path.name}")
        service.requests.clear()
        measure.cdnet("tile", "--slides", uri, "--store", f"{root}/store", environment=environment)
        size, fetched, requests = path.stat().st_size, service.downloaded(uri), [r.uri for r in service.requests]
        print(f"{path.name}: {fetched:,} of {size:,} bytes ({fetched / size:.1%}), {requests.count(uri)} requests")


if __name__ == "__main__":
    main()
