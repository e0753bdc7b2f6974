"""Finds tissue with cuCIM in the calling process, so that one CUDA context serves every worker's overviews."""

import threading

import numpy as np

from cdnet import compute
from cdnet.hardware import was_given_gpus
from cdnet.slides.tissue import ArrayBackend, Masks, cpu_backend, find_tissue


def gpu_backend() -> ArrayBackend | None:
    """Returns CuPy and cuCIM if they can run. If they cannot on a machine that has a GPU, it reports a fallback."""
    try:
        import cupy
        from cucim.skimage import morphology

        if cupy.cuda.runtime.getDeviceCount():
            return ArrayBackend(cupy, morphology)
        cause = "CuPy sees no GPU."
    except ModuleNotFoundError as error:
        cause = f"{error.name} is missing. Install the cuda13 extra."
    except Exception as error:  # Only the libraries' code ran, and their errors have no common type.
        cause = f"cuCIM cannot start: {error}"
    if was_given_gpus():
        compute.fall_back(f"The CPU finds the tissue, because {cause}")
    return None


class GpuMasks:
    """Finds tissue on the GPU, until an error or a wrong mask makes it switch to the CPU.

    Its masks are compared with the CPU's until the two have agreed on a slide that has tissue.
    """

    def __init__(self, backend: ArrayBackend) -> None:
        self.usable = True
        self._backend = backend
        self._proven = False
        self._lock = threading.Lock()

    def find(self, overview: np.ndarray, glass: tuple[int, int, int], um_per_px: float, coloured_ink: bool) -> Masks:
        arguments = overview, glass, um_per_px, coloured_ink
        with self._lock:
            if self.usable:
                try:
                    masks = find_tissue(*arguments, self._backend)
                    if not self._proven and not np.array_equal(masks, find_tissue(*arguments, cpu_backend())):
                        raise RuntimeError("its mask differs from scikit-image's")
                    self._proven |= bool(masks.tissue.any())
                    compute.note("devices", "GPU, through cuCIM")
                    return masks
                except Exception as error:  # A bug of ours is raised again below, where the CPU runs the same code.
                    compute.fall_back(f"The CPU finds the tissue, because cuCIM failed: {error}")
                    self.usable = False
        return find_tissue(*arguments, cpu_backend())
