"""The kinds of file that features come in, and why other files are not read."""

from collections.abc import Sequence
from pathlib import Path

from cdnet.errors import Refusal

PARQUET = (".parquet", ".pq")
HDF5 = (".h5", ".hdf5")
TENSOR = (".pt", ".pth")
CSV = (".csv",)
ONE_SLIDE_A_FILE = (HDF5, TENSOR, (".safetensors",), (".npz",), (".npy",), CSV)
"""Of the kinds that a folder holds, only the first is read. The others are copies or side files."""

_NOT_READ = {
    (".tar", ".gz", ".tgz", ".zip", ".zst", ".xz", ".bz2"): "is an archive. Unpack it, and give the folder.",
    (".pkl", ".pickle", ".joblib"): (
        "is a pickle, and loading one could run code. If you trust it, load it yourself and save each slide's features "
        "as SLIDE.npy."
    ),
    (".h5ad", ".zarr", "zarr.json", ".tfrecord", ".tfrecords", ".mat"): (
        "has a format that cdnet does not read. Save each slide's features as SLIDE.npy."
    ),
}
_LFS_POINTER = b"version https://git-lfs"


def has_suffix(path: Path, *kinds: tuple[str, ...]) -> bool:
    return any(path.name.lower().endswith(suffixes) for suffixes in kinds)


def is_from_another_tool(path: Path) -> bool:
    return has_suffix(path, *ONE_SLIDE_A_FILE)


def refuse_unread_kinds(paths: Sequence[Path]) -> None:
    for suffixes, cause in _NOT_READ.items():
        for path in paths:
            if has_suffix(path, suffixes):
                raise Refusal(f"{path} {cause}")


def refuse_stand_ins(paths: Sequence[Path]) -> None:
    """Refuses files whose names promise one slide's features, and that hold something else."""
    for path in paths:
        if path.name == "features.npy" and path.with_name("metadata.json").is_file():
            raise Refusal(
                f"{path} has Owkin's layout, with a folder for each slide, where the first columns may be coordinates. "
                "Save each slide's features alone as SLIDE.npy."
            )
        try:
            with path.open("rb") as file:
                start = file.read(len(_LFS_POINTER))
        except OSError as error:
            raise Refusal(f"Cannot read features from {path}: {error.strerror}.") from None
        if start == _LFS_POINTER:
            raise Refusal(f"{path} is a Git LFS pointer, and not the file itself. Fetch it with `git lfs pull`.")
