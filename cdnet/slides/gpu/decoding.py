"""Decides, slide by slide and chunk by chunk, what the GPU decodes. Whatever it declines goes to the CPU."""

import queue
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from cdnet import compute
from cdnet.slides import tiff
from cdnet.slides.chunks import Chunk, DecodedChunk
from cdnet.slides.gpu.decoder_stream import DecoderStream
from cdnet.slides.gpu.libraries import Libraries
from cdnet.slides.gpu.plans import DecodePlan, Encoding, Method, encoding_of, plan_chunk, plan_trial
from cdnet.slides.gpu.streams import stream_for
from cdnet.slides.jobs import TileSource
from cdnet.slides.readers.base import same_picture
from cdnet.slides.tiles import close_reader
from cdnet.slides.workers import TaskFailed, Workers

FEWEST_TILES = 32
"""The CPU finishes a smaller slide in the time that the GPU's decoders take to open it."""
JPEG2000_METHODS: tuple[Method, ...] = ("joined-reduced", "joined", "nvtiff")
"""The methods in the order in which they are tried, which is the best first."""
_NAMES = {"joined-reduced": "nvjpeg2000", "joined": "nvjpeg2000", "nvtiff": "nvtiff"}
_TRIAL_CANDIDATES = 256
_DECODING_ERRORS = (RuntimeError, TimeoutError, TaskFailed, CancelledError)
"""The errors after which the CPU takes over. NVIDIA's libraries and PyTorch report theirs as `RuntimeError`."""


class ChosenMethod(NamedTuple):
    method: Method
    shares_with_cpu: bool
    """True for JPEG 2000, which is slow everywhere. For JPEG, nvTIFF's own threads make better use of the cores."""


class GpuDecoding:
    """Decodes chunks on a GPU. Each encoding is tested only once, since a cohort's slides come from few scanners."""

    def __init__(self, libraries: Libraries, device: torch.device, n_streams: int, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        # Planning has its own processes, so that the GPU never waits for a worker that is busy with a slow decode.
        self._planners = Workers(max(1, n_streams // 2), timeout_seconds)
        self._decoders = [DecoderStream(libraries, stream_for(device, f"decoder {n}")) for n in range(n_streams)]
        self._idle: queue.SimpleQueue[DecoderStream] = queue.SimpleQueue()
        for decoder in self._decoders:
            self._idle.put(decoder)
        self._trials = ThreadPoolExecutor(1, "cdnet-gpu-trial")
        self._by_encoding: dict[Encoding, ChosenMethod] = {}
        self._by_job: dict[int, Future[ChosenMethod | None]] = {}
        self._failed_jobs: set[int] = set()
        self._stopped = False
        self._hung = False
        self._lock = threading.Lock()

    def read(self, chunk: Chunk, px: int) -> DecodedChunk | None:
        """Returns the decoded chunk, or None to leave it to the CPU."""
        try:
            return self._read(chunk, chunk.job.source(px))
        except _DECODING_ERRORS as error:
            if chunk.job_number not in self._failed_jobs and not self._stopped:
                compute.fall_back(f"The CPU reads some slides, because GPU decoding failed on them: {error}")
            self._failed_jobs.add(chunk.job_number)
            return None

    def close_slides(self) -> None:
        """Forgets the jobs so far, and closes their files. No call may be in progress."""
        self._by_job.clear()
        self._failed_jobs.clear()
        self._planners.call_each(close_reader)
        if not self._hung:
            for decoder in self._decoders:
                decoder.close_file()

    def stop(self) -> None:
        """Makes the calls that are in progress return soon."""
        with self._lock:
            self._stopped = True
        self._planners.close()
        self._trials.shutdown(cancel_futures=True)

    def close(self) -> None:
        """Frees the decoders. No call may be in progress."""
        if not self._hung:
            for decoder in self._decoders:
                decoder.close()

    def _read(self, chunk: Chunk, source: TileSource) -> DecodedChunk | None:
        chosen = self._method_for(chunk, source)
        if chosen is None or chunk.job_number in self._failed_jobs:
            return None
        decoder = self._take_decoder(wait=not chosen.shares_with_cpu)
        if decoder is None:
            return None
        try:
            plan = self._planners.call(plan_chunk, source, chunk.xy, chosen.method)
            if plan is None:
                return None
            return DecodedChunk(chunk, chunk.rows, self._decode(decoder, plan), reader=_NAMES[chosen.method])
        finally:
            self._idle.put(decoder)

    def _method_for(self, chunk: Chunk, source: TileSource) -> ChosenMethod | None:
        with self._lock:
            if self._stopped or len(chunk.job.xy) < FEWEST_TILES:
                return None
            if chunk.job_number not in self._by_job:
                self._by_job[chunk.job_number] = self._trials.submit(self._choose, source, chunk.job.xy)
        return self._by_job[chunk.job_number].result()

    def _choose(self, source: TileSource, xy: np.ndarray) -> ChosenMethod | None:
        """Returns the method for a slide's encoding. A failed trial is not remembered, as the slide may be at fault."""
        encoding = self._planners.call(encoding_of, source)
        if encoding is None:
            compute.fall_back(
                "The CPU reads some slides, because the GPU decodes only JPEG and JPEG 2000 TIFFs, "
                "in tiles of a moderate size, and applies no ICC profile."
            )
            return None
        if encoding not in self._by_encoding:
            is_jpeg = encoding.compression == tiff.JPEG
            method = self._first_correct_method(source, xy, ("nvtiff",) if is_jpeg else JPEG2000_METHODS)
            if method is None:
                return None
            self._by_encoding[encoding] = ChosenMethod(method, shares_with_cpu=not is_jpeg)
        return self._by_encoding[encoding]

    def _first_correct_method(self, source: TileSource, xy: np.ndarray, methods: tuple[Method, ...]) -> Method | None:
        """Compares one tile with OpenSlide's, because GPU decoders can give wrong colours without an error."""
        candidates = np.asarray(xy)[:_TRIAL_CANDIDATES]
        trial = self._planners.call(plan_trial, source, candidates, methods)
        if trial is None:
            raise RuntimeError("their stored tiles are damaged, or laid out in an uncommon way.")
        decoder = self._take_decoder(wait=True)
        if decoder is None:
            return None
        faults: list[str] = []
        try:
            for method, plan in trial.plans.items():
                fault = self._fault(decoder, plan, trial.expected)
                if fault:
                    faults.append(f"{method}: {fault}")
                    continue
                if faults:
                    compute.fall_back(f"The GPU decodes some slides by a slower method, after {'; '.join(faults)}")
                return method
        finally:
            self._idle.put(decoder)
        raise RuntimeError("; ".join(faults))

    def _fault(self, decoder: DecoderStream, plan: DecodePlan, expected: np.ndarray) -> str | None:
        try:
            tiles = self._decode(decoder, plan)
        except RuntimeError as error:
            return str(error)
        return None if same_picture(tiles[0].cpu().numpy(), expected) else "its pixels differ from OpenSlide's"

    def _take_decoder(self, wait: bool) -> DecoderStream | None:
        """Returns an idle decoder, which the caller must put back, or None if all are busy or decoding has stopped."""
        try:
            decoder = self._idle.get(block=wait)
        except queue.Empty:
            return None
        if self._stopped:
            self._idle.put(decoder)
            return None
        return decoder

    def _decode(self, decoder: DecoderStream, plan: DecodePlan) -> torch.Tensor:
        """Decodes within the time limit. After one hang, the GPU decodes nothing more."""
        try:
            return decoder.stream.submit(partial(decoder.decode, plan)).result(self._timeout)
        except TimeoutError:
            self._hung = self._stopped = True
            stream_for.cache_clear()  # The stream's thread is lost.
            compute.fall_back("The GPU decoder hung, so the CPU reads from here on.")
            raise
