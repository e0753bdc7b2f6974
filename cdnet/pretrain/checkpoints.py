"""Checkpoints: one safetensors file each, which appears whole or not at all.

A file's name holds a digest of the run's settings and tiles, so a folder can be shared: other runs' files are
never read or removed, and twins of one run may adopt or prune each other's.
"""

import json
import os
import uuid
import warnings
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cdnet.errors import Unwritable, check_version
from cdnet.pretrain.health import History
from cdnet.pretrain.objective import Objective

VERSION = 1
_KEPT = 2


def restore(objective: Objective, data: bytes) -> tuple[int, History]:
    """Load a checkpoint into `objective`; gives the number of steps done and their record."""
    tensors = safetensors.torch.load(data)
    about = json.loads(tensors.pop("about").numpy().tobytes())
    moments: dict[int, dict[str, Tensor]] = {}
    for name in [name for name in tensors if name.startswith("optimiser.")]:
        _, index, key = name.split(".")
        moments.setdefault(int(index), {})[key] = tensors.pop(name).clone()
    objective.load_state_dict(tensors)
    objective.optimiser.load_state_dict(objective.optimiser.state_dict() | {"state": moments})
    return about["step"], History(**about["history"])


def _snapshot(objective: Objective, step: int, history: History) -> dict[str, Tensor]:
    """Copies on the device, which the next step can no longer change."""
    tensors = objective.state_dict()
    for index, moments in objective.optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser.{index}.{key}": value for key, value in moments.items()}
    about = json.dumps({"step": step, "history": asdict(history)}).encode()
    tensors["about"] = torch.frombuffer(bytearray(about), dtype=torch.uint8)
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}


def _checksum(tensors: dict[str, Tensor]) -> str:
    checksum = 0
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {value.dtype} {list(value.shape)}".encode(), checksum)
        checksum = zlib.crc32(value.flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def _read(path: Path) -> bytes:
    data = path.read_bytes()  # first, because safetensors calls every file that it cannot open "not found"
    with safetensors.safe_open(path, "pt") as file:
        about = file.metadata() or {}
    check_version(path, int(about["version"]), VERSION)
    if "crc32" in about and about["crc32"] != _checksum(safetensors.torch.load(data)):  # 0.2.0 wrote none
        raise ValueError("it fails its checksum")
    return data


class Checkpoints:
    """Reads and writes one run's checkpoints. Writing happens in a thread, beside training."""

    def __init__(self, folder: Path, run: str) -> None:
        self._folder, self._run = folder, run
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def newest(self) -> bytes:
        """The newest checkpoint that can be read, or nothing."""
        for path in reversed(self._files("safetensors")):
            try:
                return _read(path)
            except FileNotFoundError:  # a twin has pruned it
                continue
            except (KeyError, ValueError, safetensors.SafetensorError) as error:
                warnings.warn(f"The checkpoint {path} is damaged and is passed over: {error}", stacklevel=1)
                path.unlink(missing_ok=True)  # or sound ones of earlier steps would be pruned in its favour
        return b""

    def save(self, objective: Objective, step: int, history: History) -> None:
        """Start writing the state after `step` steps."""
        self.wait()
        self._writing = self._writer.submit(self._write, _snapshot(objective, step, history), step)

    def wait(self) -> None:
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
            return  # the next step's loss will say so; the last good checkpoint must outlive it
        path = self._folder / f"{self._run}-{step:09}.safetensors"
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        self._folder.mkdir(parents=True, exist_ok=True)
        about = {"format": "cdnet-checkpoint", "version": str(VERSION), "crc32": _checksum(tensors)}
        try:
            with partial.open("wb") as file:
                file.write(safetensors.torch.save(tensors, about))
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):  # a twin that is further on has pruned it
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        abandoned = [other for other in self._files("partial") if other.name < path.stem]
        for old in self._files("safetensors")[:-_KEPT] + abandoned:
            old.unlink(missing_ok=True)
