"""Checkpoints: one safetensors file each, which appears whole or not at all.

A file's name holds a digest of the run's settings and data, so runs can share a folder. A run never reads or removes
the files of a different run. Identical runs may resume from each other's files, and prune them.
"""

import os
import uuid
import warnings
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cdnet.errors import Unwritable, check_version

VERSION = 1
_KEPT = 2


def _checksum(tensors: dict[str, Tensor]) -> str:
    checksum = 0
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {value.dtype} {list(value.shape)}".encode(), checksum)
        checksum = zlib.crc32(value.flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def _read(path: Path) -> bytes:
    data = path.read_bytes()  # This comes first, because safetensors calls every file that it cannot open "not found".
    with safetensors.safe_open(path, "pt") as file:
        about = file.metadata() or {}
    check_version(path, int(about["version"]), VERSION)
    if "crc32" in about and about["crc32"] != _checksum(safetensors.torch.load(data)):  # 0.2.0 wrote none
        raise ValueError("it fails its checksum")
    return data


class Checkpoints:
    """Reads and writes one run's checkpoints. A background thread writes them while training goes on."""

    def __init__(self, folder: Path, run: str) -> None:
        self._folder = folder
        self._run = run
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def newest(self) -> bytes:
        """Returns the newest checkpoint that can be read, or no bytes if there is none."""
        for path in reversed(self._files("safetensors")):
            try:
                return _read(path)
            except FileNotFoundError:  # An identical run has pruned it.
                continue
            except (KeyError, ValueError, safetensors.SafetensorError) as error:
                warnings.warn(f"The checkpoint {path} is damaged, so it is skipped and deleted: {error}", stacklevel=1)
                path.unlink(missing_ok=True)  # Otherwise pruning would keep it in place of an older, sound one.
        return b""

    def save(self, tensors: dict[str, Tensor], step: int) -> None:
        """Starts to write the state after `step` steps. The tensors must be copies that no later step changes."""
        self.wait()
        self._writing = self._writer.submit(self._write, tensors, step)

    def wait(self) -> None:
        """Waits for the write that is in progress, and raises its error if it failed."""
        writing, self._writing = self._writing, None
        try:
            if writing is not None:
                writing.result()
        except OSError as error:
            raise Unwritable(f"Cannot write a checkpoint to {self._folder}: {error}. Run again to resume.") from error

    def close(self) -> None:
        self._writer.shutdown()
        self.wait()

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self._folder.glob(f"{self._run}-*.{suffix}"))

    def _write(self, tensors: dict[str, Tensor], step: int) -> None:
        tensors = {name: value.cpu() for name, value in tensors.items()}
        if not all(value.isfinite().all() for value in tensors.values()):
            return  # The next step's loss will stop the run, and the last good checkpoint must stay.
        path = self._folder / f"{self._run}-{step:09}.safetensors"
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        self._folder.mkdir(parents=True, exist_ok=True)
        about = {"format": "cdnet-checkpoint", "version": str(VERSION), "crc32": _checksum(tensors)}
        try:
            with partial.open("wb") as file:
                file.write(safetensors.torch.save(tensors, about))
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):  # An identical run that is further on has pruned it.
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        abandoned = [other for other in self._files("partial") if other.name < path.stem]
        for old in self._files("safetensors")[:-_KEPT] + abandoned:
            old.unlink(missing_ok=True)
