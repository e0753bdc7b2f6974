"""What runs on the null GPU, each in a process of its own. `python -m tests.null_gpu.scenarios` forks them on request.

The null GPU stands in for CUDA's libraries. PyTorch's own allocator, streams, graphs and compiler run on it, but
kernels do nothing. So a scenario can count memory, graphs and compilations, and must switch off every check of a value.
"""

import copy
import ctypes
import gc
import json
import multiprocessing
import os
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch._inductor.compile_fx
import torch._inductor.config
from torch._dynamo.utils import counters

from cdnet.config.encoders import parse_frozen
from cdnet.config.tiling import ReadingSettings
from cdnet.mil import stepping
from cdnet.mil.members import Members
from cdnet.models import detail_fused, inference
from cdnet.models.encoder import frozen_encoder, fuse
from cdnet.pretrain import dino, health, jpeg, loader, loop, worker
from cdnet.pretrain.job import Job
from cdnet.pretrain.packs import Packs
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.sampling import samples
from cdnet.pretrain.schedule import plan_schedule
from cdnet.slides import prefetch
from cdnet.slides.gpu import decoding
from cdnet.slides.gpu.libraries import Libraries
from cdnet.slides.jobs import ReadJob, SlideEnd
from cdnet.slides.stream import stream_tiles
from tests import forked
from tests.mil.reference import fit_classes
from tests.models.helpers import publish, textured, untrained
from tests.pretrain.helpers import quick, write_pack
from tests.slides.drawing import texture, write_slide

DRIVER = ctypes.CDLL("libcuda.so.1")


def counter(name):
    return ctypes.c_long.in_dll(DRIVER, f"null_{name}").value


def opened_devices():
    calls = (ctypes.c_long * 8).in_dll(DRIVER, "null_ctx")
    return [number for number, count in enumerate(calls) if count]


def reserved_gib():
    return torch.cuda.memory_reserved() / 2**30


def compilations():
    return counters["stats"]["unique_graphs"]


def published(folder):
    publish(folder, "vit_tiny_patch16_224", depth=1)
    return frozen_encoder(parse_frozen(f"{folder}@5x"))


def tiles(count, device="cuda"):
    return torch.empty((count, 896, 896, 3), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)


def encoder_over_slides(folder):
    """Each slide ends with a batch of another size."""
    outside = published(folder)
    batch = tiles(256)
    precisions = set()
    outside.networks[0].model.blocks[0].mlp.fc1.register_forward_hook(lambda *call: precisions.add(str(call[2].dtype)))
    encoder = fuse(untrained("cdnet"), outside).cuda()
    found = []
    for size in (256, 255, *np.random.default_rng(0).integers(1, 256, 12)):
        encoder.embed(batch[:size])
        found.append({"compilations": compilations(), "graphs": counter("graphs"), "gib": reserved_gib()})
    return {"slides": found[1:], "published_precisions": sorted(precisions)}


def encoder_graphs(folder):
    """Returns how many graphs are alive after each step, and whether embedding then records anew."""
    torch._dynamo.config.disable = True
    recordings, begin = [], torch.cuda.CUDAGraph.capture_begin
    torch.cuda.CUDAGraph.capture_begin = lambda *call, **options: recordings.append(1) or begin(*call, **options)

    def embed(encoder):
        before = len(recordings)
        encoder.embed(tiles(2))
        return len(recordings) > before

    gc.disable()
    encoder, alive, recorded = untrained("vit@5x").cuda(), {}, {}
    recorded["first"], recorded["again"] = embed(encoder), embed(encoder)
    encoder.cpu()
    alive["on the CPU"] = counter("graphs")
    recorded["moved back"] = embed(encoder.cuda())
    norm = encoder.networks[0].norm
    norm.weight.data = norm.weight.data.clone()
    recorded["one weight replaced"] = embed(encoder)
    encoder.load_state_dict({name: value.clone() for name, value in encoder.state_dict().items()}, assign=True)
    recorded["weights assigned"] = embed(encoder)
    alive["in use"] = counter("graphs")
    duplicate = copy.deepcopy(encoder)
    recorded["copied"] = embed(duplicate)
    del encoder, duplicate
    alive["deleted"] = counter("graphs")
    return {"alive": alive, "recorded": recorded}


def fit_once(classifier, sizes, models):
    bags = [np.zeros((size, 384), np.float32) for size in sizes]
    rng = np.random.default_rng(0)
    roles = rng.choice(3, (models, len(bags)), p=(0.64, 0.16, 0.2))
    roles[:, :2] = 0, 1
    members = Members(np.zeros(models, int), roles == 0, roles == 1, np.arange(models))
    fit_classes(bags, np.arange(len(bags)) % 2, members, classifier=classifier, epochs=1)


def classifier_fits(folder):
    """Fits several times, with the garbage collector switched off."""
    gc.disable()
    sizes, found = np.geomspace(50, 4096, 40).astype(int), []
    for _ in range(4):
        replays = counter("replays")
        fit_once("gated_attention", sizes, 25)
        found.append({"graphs": counter("graphs"), "replays": counter("replays") - replays, "gib": reserved_gib()})
    return {"fits": found, "peak_gib": torch.cuda.max_memory_reserved() / 2**30}


def graphs_beside_others(folder):
    """An encoder's graph stays in use while more fits come and go than PyTorch has streams."""
    torch._dynamo.config.disable = True

    def in_use():
        blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
        return {block["address"] for block in blocks if block["state"] == "active_allocated"}

    encoder = untrained("vit@5x").cuda()
    encoder.embed(tiles(1))
    needed = in_use()
    losses = stepping.Stepper._gradient

    def losses_amid_garbage(*arguments):
        """Allocating many objects starts the collector, if it is on."""
        if torch.cuda.is_current_stream_capturing() and gc.isenabled():
            gc.collect()
        return losses(*arguments)

    stepping.Stepper._gradient = losses_amid_garbage
    unused = untrained("vit@5x").cuda()
    unused.embed(tiles(1))
    unused.cycle = [unused]
    del unused
    freed = set()
    for _ in range(34):
        fit_once("dsmil", [60, 60], 1)
        freed |= needed - in_use()
    return {"freed": len(freed), "violations": counter("violations")}


class SlowLibrary:
    """Decoding takes a while, so that every decoder gets work."""

    def __getattr__(self, name):
        return lambda *arguments: time.sleep(0.02 * (name == "nvtiffDecode")) or 0


def read_on_gpu(folder, calls, device):
    prefetch.load_libraries = lambda: Libraries(SlowLibrary(), SlowLibrary())
    decoding.same_picture = lambda *pictures: True
    path = write_slide(folder / "a.svs", texture(1900, 1900), mpp=0.2528)
    for _ in range(calls):
        jobs = [ReadJob(path, np.zeros((count, 2), np.int64), 1773) for count in (192, 70, 5)]
        ends = [end for end in stream_tiles(jobs, ReadingSettings(workers=4), 256, device) if isinstance(end, SlideEnd)]
        yield {"readers": [end.reader for end in ends], "gib": reserved_gib()}


def decoding_over_slides(folder):
    """The model takes a quarter of the GPU."""
    model = torch.empty(torch.cuda.mem_get_info()[1] // 4, dtype=torch.uint8, device="cuda")
    return {"calls": list(read_on_gpu(folder, 7, "cuda")), "model_gib": model.nbytes / 2**30}


def train(folder, device, steps):
    torch.cuda.set_device(device)
    jpeg._decode_on_device = lambda jpegs, device: tiles(len(jpegs), device).contiguous()
    jpeg._MEAN_ERROR_ALLOWED = float("inf")
    health.Monitor._check = health.Monitor._log = lambda *arguments: None
    settings, packs = quick(batch_size=4), Packs([write_pack(folder / "a.parquet", textured(16))])
    schedule = plan_schedule(len(packs), settings.model_copy(update={"max_steps": steps}))
    objective, monitor = loop.build_objective(schedule, Ranks(device)), health.Monitor(schedule, health.History())
    batches = samples(len(packs), schedule, objective.trained_network.depth, 0)
    with closing(loader.Loader(packs, batches, settings, device, 1)) as views:
        for step in range(steps):
            monitor.record(step, objective.step(step, views, 1), 0)
            yield {"compilations": compilations(), "gib": reserved_gib()}


def training_steps(folder):
    return {"steps": list(train(folder, torch.device("cuda", 0), 12))}


def hung_training(folder):
    def hang(*arguments):
        time.sleep(60)
        os._exit(0)

    worker._STALL_SECONDS, dino.Dino.step = 1, hang
    packs = [write_pack(folder / "a.parquet", textured(16))]
    job = Job(packs=packs, settings=quick(), checkpoints=folder, out=folder)
    (folder / "job.json").write_text(job.model_dump_json())
    return worker.main([str(folder / "job.json")])


def second_gpu(folder):
    """Does all that a process does when it is given GPU 1."""
    device, opened = torch.device("cuda", 1), {}
    list(train(folder, device, 2))
    opened["training"] = opened_devices()
    list(read_on_gpu(folder, 1, str(device)))
    opened["reading"] = opened_devices()
    untrained("cdnet").to(device).embed(tiles(3, device))
    opened["embedding"] = opened_devices()
    return opened


def play(name, folder):
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._inductor.config.triton.autotune_pointwise = False
    detail_fused.check_kernels = lambda device: None
    inference.Inference._try_float16 = lambda *arguments: True
    torch.Tensor.isfinite = lambda tensor: torch.tensor(True)
    print(json.dumps(globals()[name](Path(folder))))


def serve():
    """Answers each request on standard input with how its scenario ended. Only the forked processes start CUDA."""
    gc.freeze()
    for name, folder, variables in map(json.loads, sys.stdin):
        done = forked.run(play, name, folder, variables=variables, context=multiprocessing.get_context("fork"))
        print(json.dumps(vars(done)), flush=True)


if __name__ == "__main__":
    serve()
