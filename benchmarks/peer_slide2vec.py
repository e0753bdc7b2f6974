"""slide2vec's side of peer.py, run by its own interpreter: a JSON request a line in, a JSON answer a line out."""

import json
import os
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import hs2p
import numpy as np
import slide2vec
import timm
import torch
from slide2vec.encoders import TorchTileEncoder, register_encoder

INPUT_PX = 224
PRECISION = "bf16" if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8 else "fp32"
"""The same as cdnet's."""


@cache
def model(name: str, patch_px: int) -> slide2vec.Model:
    """Any timm model, added in the way that slide2vec documents for custom encoders."""
    network = timm.create_model(name, pretrained=True, num_classes=0)
    width, scaling = network.head_hidden_size, {key: network.pretrained_cfg[key] for key in ("mean", "std")}
    about = {"encode_dim": width, "input_size": patch_px, "supports_variable_input_size": False}

    @register_encoder(
        f"{name}-{patch_px}", **about, supported_spacing_um=None, default_spacing_um=0.5, precision=PRECISION
    )
    class Encoder(TorchTileEncoder):
        def __init__(self, *, output_variant: str | None = None) -> None:
            super().__init__(network, encode_dim=width, input_size=INPUT_PX, **scaling, output_variant=output_variant)

        def encode_tiles(self, batch: torch.Tensor) -> torch.Tensor:
            """slide2vec would run the model at the patch's size. Resizing, as cdnet does, gives both the same work."""
            if patch_px != INPUT_PX:
                batch = torch.nn.functional.interpolate(batch, INPUT_PX, mode="bilinear", antialias=True)
            return super().encode_tiles(batch)

    return slide2vec.Model.from_preset(f"{name}-{patch_px}")


def pipeline(
    out: str, encoder: str, mpp: float, patch_px: int, tuning: dict[str, Any], tilers: int = 1
) -> slide2vec.Pipeline:
    torch.set_num_threads(tuning["model_threads"])
    backend, workers = tuning["reader"]
    batch_size, supertiles = tuning["batches"]
    # Its default tolerance of 5% refuses a scan of 0.526 µm per pixel, which it will not enlarge.
    tiling = hs2p.TilingConfig(
        requested_spacing_um=mpp, requested_tile_size_px=patch_px, tolerance=0.06, overlap=0.0, backend=backend
    )
    preprocessing = slide2vec.PreprocessingConfig(
        tiling=tiling,
        num_cucim_workers=workers,
        use_supertiles=bool(supertiles),
        adaptive_batching=supertiles == "whole",
    )
    execution = slide2vec.ExecutionOptions(
        output_dir=Path(out),
        batch_size=batch_size,
        num_workers_per_gpu=workers,
        num_preprocessing_workers=tilers,
        precision=PRECISION,
    )
    return slide2vec.Pipeline(model(encoder, patch_px), preprocessing, execution=execution)


def whole(slides: list[str], **options: Any) -> dict[str, Any]:
    """Finds the tissue, and embeds it."""
    return {"patches": sum(file.num_tiles for file in pipeline(**options).run(slides).tile_artifacts)}


def place(slides: list[str], xy: list[list[int]], size: float, **options: Any) -> dict[str, Any]:
    """Writes the coordinates of the patches of `size` at the corners `xy`, for each slide, and returns them."""
    chosen, out = pipeline(**options), Path(options["out"])
    unfiltered = hs2p.FilterConfig(ref_tile_size=options["patch_px"], a_t=0, a_h=0)
    quick = replace(chosen.preprocessing, preview=hs2p.PreviewConfig(), filter=unfiltered)
    slide2vec.Pipeline(chosen.model, quick, execution=chosen.execution).run(slides, tiling_only=True)
    for about in out.glob("tiles/*.meta.json"):
        found = hs2p.load_tiling_result(about.with_name(about.name.replace(".meta.json", ".npz")), about)
        # On its own grid, whose step may differ a little: only there does it read neighbours as one block.
        corners = xy[0] + np.rint(np.subtract(xy, xy[0]) / size).astype(int) * found.step_px_lv0
        x, y = (corners := corners[np.lexsort(corners.T[::-1])]).T
        found.tiles = replace(found.tiles, x=x, y=y, tissue_fractions=np.ones(len(x), np.float32), tile_index=None)
        hs2p.save_tiling_result(found, out)
    return {"xy": corners.tolist()}


def placed(coordinates: str, **options: Any) -> dict[str, Any]:
    """Embeds the patches that `place` wrote, and times that."""
    chosen, start = pipeline(**options), time.perf_counter()
    files = chosen.run_with_coordinates(coordinates).tile_artifacts
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "patches": sum(file.num_tiles for file in files), "first": str(files[0].path)}


def versions() -> dict[str, Any]:
    return {module.__name__: module.__version__ for module in (slide2vec, hs2p, torch, timm)}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print is no answer
    tasks = {task.__name__: task for task in (whole, place, placed, versions)}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(tasks[name](**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
