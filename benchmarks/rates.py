"""Timing and printing for the benchmarks that can use a GPU."""

import gc
import math
import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from cdnet.models.gpu import training_precision

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"


def drawn_tiles(n: int) -> Tensor:
    """Returns tiles of pink-coloured noise at two scales, whose JPEG is about the size of a tissue tile's."""
    torch.manual_seed(0)
    noise = sum(F.interpolate(torch.randn(n, 1, side, side), 896, mode="bilinear") for side in (56, 400))
    return (torch.tensor([190, 140, 185])[:, None, None] + 30 * noise).clamp(0, 255).to(torch.uint8)


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """Returns the mean duration of a call."""
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if ON_GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def best_rates(tiles: int, rounds: int, works: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Returns each function's tiles per second in its best round. They take turns, after one round of warming up."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            times[name].append(seconds(work, 5 if ON_GPU else 1))
    return {name: tiles / min(taken[1:]) for name, taken in times.items()}


def best_rate(tiles: int, rounds: int, work: Callable[[], object]) -> float:
    return best_rates(tiles, rounds, {"work": work})["work"]


def sustained_rate(work: Callable[[int], int], count: int, duration: float) -> float:
    """Returns the items per second in one call of `work` that lasts about `duration` seconds or more.

    `work` is told how many items to do, at first `count`. It returns how many it did, which is fewer if it has no more.
    """
    while True:
        start = time.perf_counter()
        done = work(count)
        elapsed = time.perf_counter() - start
        if elapsed >= duration / 2 or done < count:
            return done / elapsed
        count = math.ceil(done * duration / elapsed)


def reference_precision() -> str:
    """Returns the precision of the reference model's matrix products on this device."""
    return str(training_precision(DEVICE)).removeprefix("torch.")


def release_memory() -> None:
    """Gives the GPU's memory that earlier work has left in PyTorch's cache back to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


def print_table(title: str, rates: dict[str, float]) -> None:
    """The first row is the baseline."""
    print(f"\n| {title} | Tiles/s | Times the first row |\n|---|--:|--:|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.1f} | {rate / next(iter(rates.values())):.2f} |", flush=True)


def cpu_name() -> str:
    about = Path("/proc/cpuinfo")
    names = [line for line in about.read_text().splitlines() if "model name" in line] if about.exists() else []
    return names[0].partition(": ")[2] if names else platform.processor()


def print_hardware() -> None:
    gpu = f"{torch.cuda.get_device_name()}, " if ON_GPU else ""
    print(f"{gpu}{cpu_name()} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, ", end="")
    print(f"torch {torch.__version__}")
