"""A URI is a plain path or a place in a bucket. These functions are the only ones that tell which."""

import os
from pathlib import Path

from cdnet.errors import Refusal


def local_path(uri: str) -> Path:
    """Where the file or folder at `uri` can be read on this machine. Never write there."""
    if "://" in uri:
        raise Refusal(f"{uri} is not a local path. This version reads and writes local or mounted folders only.")
    return Path(os.path.abspath(Path(uri).expanduser()))  # noqa: PTH100 - a link keeps its own name


def absolute(uri: str) -> str:
    """The spelling to store, which means the same in any working folder. Nothing is fetched."""
    return str(local_path(uri))


def join(uri: str, *names: str) -> str:
    return os.path.normpath(Path(uri, *names))


def is_file(uri: str) -> bool:
    return local_path(uri).is_file()
