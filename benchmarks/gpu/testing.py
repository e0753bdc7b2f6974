"""Runs the tests that are marked `gpu`."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.worker import Context
from benchmarks.rates import DEVICE, ON_GPU
from cdnet.parallel import usable_cores

_MARKER = re.compile(r"^\s*(@|pytestmark\b.*)pytest\.mark\.gpu\b", re.MULTILINE)
_QUICK_TESTS = "test_members_stepped_together_follow_the_reference_loop"
"""The others take over a minute on a CPU. They are still collected, which shows that they can be imported."""
_GIB_A_PROCESS, _MOST_PROCESSES = 8, 8


class Tally:
    """A pytest plug-in that saves the outcomes as they come, so that a test that hangs loses no earlier one."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.passed = 0
        self.failed: list[str] = []
        self.skipped: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            self.failed.append(report.nodeid)
            print(f"\n{report.nodeid} failed:\n{report.longreprtext}")
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self.skipped[reason.removeprefix("Skipped: ")] += 1
        elif report.when == "call":
            self.passed += 1
        self._context.save(tests={"passed": self.passed, "failed": self.failed, "skipped": self.skipped})

    pytest_collectreport = pytest_runtest_logreport


def run_tests(context: Context) -> None:
    if not (files := files_with_gpu_tests()):
        raise SystemExit("No test under tests/ is marked `gpu`.")
    options = ["-m", "gpu and not slow", "--quiet", "--tb=short", "--no-summary", "--continue-on-collection-errors"]
    options += ["-p", "no:cacheprovider", f"--basetemp={context.folder / 'pytest'}"]
    if context.quick:
        options += ["-k", _QUICK_TESTS]
    if (processes := _processes()) > 1:
        options += [f"--numprocesses={processes}"]
    tally = Tally(context)
    status = pytest.main([*options, *map(str, files)], plugins=[tally])
    if status != pytest.ExitCode.OK or not tally.passed:
        raise SystemExit(f"pytest ended with status {status:d}: {tally.passed} passed, {len(tally.failed)} failed.")


def files_with_gpu_tests() -> list[Path]:
    """Only these are collected, since others import kfp."""
    files = sorted(Path("tests").rglob("test_*.py"))
    return [file for file in files if _MARKER.search(file.read_text(encoding="utf-8"))]


def _processes() -> int:
    """The tests spend most of their time compiling, which several processes can do at once."""
    if not ON_GPU or not find_spec("xdist"):
        return 1
    gib = torch.cuda.get_device_properties(DEVICE).total_memory >> 30
    return min(_MOST_PROCESSES, usable_cores() // 2, gib // _GIB_A_PROCESS)
