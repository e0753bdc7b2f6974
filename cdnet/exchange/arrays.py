"""Reading PyTorch, safetensors and NumPy files. They are mapped and not loaded, and no code in them is run."""

import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cdnet.errors import Refusal
from cdnet.exchange.shapes import StoredArray
from cdnet.wording import examples

_FEATURES = ("features", "feats", "embeddings", "tile_embeds")
"""The names under which a file with several arrays may hold its features."""
_COORDS = "coords"


def features(path: Path) -> StoredArray:
    with _reading(path):
        arrays = _open(path)
        names = [name for name in _FEATURES if name in arrays] or [name for name in arrays if name != _COORDS]
        if len(names) != 1:
            raise Refusal(
                f"It is unclear which array of {path} holds the features. It has: {examples([*arrays]) or 'none'}. "
                "Save them under the name `features`."
            )
        return _numbers(arrays[names[0]], path)


def coords(path: Path) -> StoredArray | None:
    with _reading(path):
        arrays = _open(path)
        return _numbers(arrays[_COORDS], path) if _COORDS in arrays else None


def columns(path: Path, names: Sequence[str]) -> list[StoredArray]:
    with _reading(path):
        arrays = _open(path)
        return [_numbers(arrays[name], path) for name in names]


@dataclass(frozen=True)
class _Tensor:
    """Converts a tensor piece by piece, since NumPy has no bfloat16."""

    tensor: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        piece = self.tensor[index].detach()
        return (piece.float() if piece.is_floating_point() else piece).numpy()


@dataclass(frozen=True)
class _ZipMember:
    """One array of an .npz file, which may be compressed."""

    name: str

    def mapped(self, path: Path) -> np.ndarray:
        with zipfile.ZipFile(path) as archive, archive.open(self.name) as member, tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(member, copy)
            copy.flush()
            return np.load(copy.name, mmap_mode="r")  # The mapping outlives the copy's name.


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # Each of these parsers has many kinds of error for a damaged file.
        if "Python objects" in str(error):
            raise _pickled(path, ["NumPy arrays of objects"]) from None
        if isinstance(error, OSError) and error.strerror:
            raise Refusal(f"Cannot read features from {path}: {error.strerror}.") from None
        raise Refusal(f"{path} is damaged, or is not a {path.suffix} file. Replace or remove the file.") from None


def _open(path: Path) -> dict[str, Any]:
    """Returns the file's contents by name. A bare array has the name `features`."""
    match path.suffix.lower():
        case ".npy":
            return {_FEATURES[0]: np.lib.format.open_memmap(path, "r")}
        case ".npz":
            with zipfile.ZipFile(path) as archive:
                return {name.removesuffix(".npy"): _ZipMember(name) for name in archive.namelist()}
        case ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        case _:
            loaded = _load_tensors(path)
            if isinstance(loaded, dict):
                return {str(name): value for name, value in loaded.items()}
            return {_FEATURES[0]: loaded}


def _load_tensors(path: Path) -> Any:
    import torch

    is_zip = zipfile.is_zipfile(path)
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError:
        if is_zip and (objects := torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            raise _pickled(path, objects) from None
        raise


def _pickled(path: Path, objects: Collection[str]) -> Refusal:
    return Refusal(
        f"{path} holds pickled Python objects ({examples(sorted(objects))}), and loading those could run code. "
        "If you trust the file, load it yourself and save the features as a tensor, or in an .npy file."
    )


def _numbers(value: Any, path: Path) -> StoredArray:
    if isinstance(value, _ZipMember):
        value = value.mapped(path)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "fiu":
            return value
    else:
        import torch

        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.is_cpu
        if is_dense and not (value.is_complex() or value.is_quantized):
            return _Tensor(value)
    kind = getattr(value, "dtype", type(value).__name__)
    raise Refusal(f"{path} holds {kind} where a dense array of real numbers is needed. Replace or remove the file.")
