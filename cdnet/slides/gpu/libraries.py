"""NVIDIA's decoders, which ship as C libraries with no Python interface of their own."""

import ctypes
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_NVTIFF_VERSION = (0, 8)
"""nvTIFF's structures change from one minor version to the next."""


@dataclass(frozen=True)
class Libraries:
    nvtiff: Any
    nvjpeg2k: Any


@cache
def load_libraries() -> Libraries | None:
    """Returns None unless the libraries of the `cuda13` extra are installed. The caller reports that as a fallback."""
    try:
        # nvTIFF opens the other two by name, so they are loaded first.
        _, nvjpeg2k, nvtiff = map(_load, ("libnvjpeg.so.13", "libnvjpeg2k.so.0", "libnvtiff.so.0"))
    except OSError:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvtiff.nvtiffGetProperty(0, ctypes.byref(major))
    nvtiff.nvtiffGetProperty(1, ctypes.byref(minor))
    return Libraries(nvtiff, nvjpeg2k) if (major.value, minor.value) == _NVTIFF_VERSION else None


def _load(name: str) -> ctypes.CDLL:
    wheels = find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or []:
        for path in Path(folder).glob(f"*/lib/{name}"):
            with suppress(OSError):
                return ctypes.CDLL(str(path))
    return ctypes.CDLL(name)


def call(library: Any, name: str, *arguments: Any) -> None:
    status = getattr(library, name)(*arguments)
    if status:
        raise RuntimeError(f"{name} returned status {status}")


def create(library: Any, name: str, *before: Any, after: tuple[Any, ...] = ()) -> ctypes.c_void_p:
    """Calls a function that returns a handle through a pointer among its arguments."""
    handle = ctypes.c_void_p()
    call(library, name, *before, ctypes.pointer(handle), *after)
    return handle
