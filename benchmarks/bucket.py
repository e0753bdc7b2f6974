"""The bytes that a command fetches of each slide in a bucket, against the tests' emulator.

python -m benchmarks.bucket SLIDE... [--model MODEL]
"""

import argparse
import os
from pathlib import Path

from benchmarks import measure
from tests.buckets import Service


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--model", help="After tiling, also predict with this model.")
    options, service = parser.parse_args(), Service()
    root, environment = service.bucket(), os.environ | {"STORAGE_EMULATOR_HOST": service.url}
    uris = {path: service.upload(path, f"{root}/slides/{path.name}") for path in options.slides}
    given = ["--slides", f"{root}/slides", "--store", f"{root}/store", "--set", "storage.slide_cache_gb=1e-6"]
    for command in [["tile"], *([["predict", "--model", options.model]] if options.model else [])]:
        service.requests.clear()
        measure.cdnet(*command, *given, environment=environment)
        for path, uri in uris.items():
            size, fetched = path.stat().st_size, service.downloaded(uri)
            requests = sum(request.uri == uri for request in service.requests)
            print(
                f"{command[0]} {path.name}: {fetched:,} of {size:,} bytes ({fetched / size:.1%}), {requests} requests"
            )


if __name__ == "__main__":
    main()
