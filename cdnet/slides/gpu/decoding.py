"""Decides, slide by slide and chunk by chunk, what the GPU decodes. Whatever it declines goes to the cores."""

import queue
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from cdnet.slides.gpu.lane import Lane
from cdnet.slides.gpu.libraries import Libraries
from cdnet.slides.gpu.plans import Method, Plan, plan_chunk, plan_trial
from cdnet.slides.jobs import ReadJob
from cdnet.slides.readers.base import same_picture
from cdnet.slides.workers import Workers

FEWEST_TILES = 32
"""The cores finish a smaller slide in the time that its trial takes."""
_NAMES = {"joined-reduced": "nvjpeg2000", "joined": "nvjpeg2000", "nvtiff": "nvtiff"}


class Verdict(NamedTuple):
    method: Method
    shares_with_cores: bool
    """JPEG 2000 is slow on both, so both work. nvTIFF's host threads get more JPEG out of a core than a worker does."""


class GpuDecoding:
    def __init__(
        self, jobs: Sequence[ReadJob], libraries: Libraries, device: torch.device, lanes: int, timeout_seconds: float
    ) -> None:
        self._jobs, self._timeout = jobs, timeout_seconds
        # Their own processes, so that the GPU never waits for a worker that is deep in a slow decode.
        self._planners = Workers(max(1, lanes // 2), timeout_seconds)
        self._lanes: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for _ in range(lanes):
            self._lanes.put(Lane(libraries, device))
        self._trials = ThreadPoolExecutor(1, "cdnet-gpu-trial")
        self._verdicts: dict[int, Future[Verdict | None]] = {}
        self._given_up: set[int] = set()
        self._stopped = self._hung = False
        self._lock = threading.Lock()

    def read(self, number: int, xy: np.ndarray) -> tuple[torch.Tensor, str] | None:
        """These tiles of job `number` with the decoder's name, or None to leave them to the cores."""
        job = self._jobs[number]
        try:
            verdict = self._verdict(number)
            if verdict is None or number in self._given_up:
                return None
            if (lane := self._take_lane(wait=not verdict.shares_with_cores)) is None:
                return None
            try:
                plan = self._planners.call(plan_chunk, job.path, job.size, xy, verdict.method)
                return (self._decode(lane, plan), _NAMES[verdict.method]) if plan else None
            finally:
                self._lanes.put(lane)
        except Exception as error:
            if number not in self._given_up and not self._stopped:
                warnings.warn(f"{job.path}: the GPU gave way to the CPU: {error}", stacklevel=1)
            self._given_up.add(number)
            return None

    def stop(self) -> None:
        """Makes calls in progress return soon."""
        with self._lock:
            self._stopped = True
        self._planners.close()
        self._trials.shutdown(cancel_futures=True)

    def close(self) -> None:
        """Once no call is in progress."""
        while not self._lanes.empty():
            lane = self._lanes.get()
            if not self._hung:
                lane.close()

    def _verdict(self, number: int) -> Verdict | None:
        with self._lock:
            if self._stopped:
                return None
            # The next slide's trial runs while this one is read.
            for job in range(number, min(number + 2, len(self._jobs))):
                if job not in self._verdicts and len(self._jobs[job].xy) >= FEWEST_TILES:
                    self._verdicts[job] = self._trials.submit(self._try_methods, self._jobs[job])
        return self._verdicts[number].result() if number in self._verdicts else None

    def _try_methods(self, job: ReadJob) -> Verdict | None:
        """The first method whose first tile is the plain reader's: GPU decoders give wrong colours without an error."""
        trial = self._planners.call(plan_trial, job.path, job.size, np.asarray(job.xy)[:256])
        if trial is None or (lane := self._take_lane(wait=True)) is None:
            return None
        faults = []
        try:
            for method, plan in trial.plans.items():
                try:
                    if same_picture(self._decode(lane, plan)[0].cpu().numpy(), trial.expected):
                        return Verdict(method, shares_with_cores=not trial.is_jpeg)
                    faults.append(f"{method}: its pixels differ from OpenSlide's")
                except RuntimeError as error:
                    faults.append(f"{method}: {error}")
        finally:
            self._lanes.put(lane)
        raise RuntimeError("; ".join(faults))

    def _take_lane(self, wait: bool) -> Lane | None:
        with suppress(queue.Empty):
            lane = self._lanes.get(block=wait)
            if not self._stopped:
                return lane
            self._lanes.put(lane)
        return None

    def _decode(self, lane: Lane, plan: Plan) -> torch.Tensor:
        """In a thread that can be abandoned. After one hang, the GPU decodes nothing more."""
        result: Future[torch.Tensor] = Future()

        def run() -> None:
            try:
                result.set_result(lane.decode(plan))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return result.result(self._timeout)
        except TimeoutError:
            warnings.warn(f"{plan.path}: the GPU decoder hung, so the CPU reads from here on.", stacklevel=1)
            self._hung = self._stopped = True
            raise
