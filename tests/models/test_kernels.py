"""The fused detail kernels: run on a GPU if there is one, otherwise in Triton's interpreter, and compiled for H100."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.reference import ReferenceCDNet
from cdnet.models import detail, gpu
from cdnet.models.cdnet import CDNet
from cdnet.models.layers import Block
from cdnet.models.regions import RegionalCDNet
from tests.models.helpers import relative_error, roughen, textured

triton = pytest.importorskip("triton")


def compare_with_reference(device):
    """Runs in a process of its own, because Triton picks its interpreter when a kernel is defined."""
    from cdnet.models import detail_fused

    tolerance = 1e-2 if device == "cuda" else 1e-4  # a GPU multiplies float32 as TF32
    torch.manual_seed(0)
    blocks = [roughen(Block(24, 4), seed).to(device) for seed in (1, 2)]
    for cells in (1, 7, 38):  # part of a program's tile, a ragged end, and more tiles than programs
        x = torch.randn(cells, 16, 24, device=device, requires_grad=True)
        inputs = [x, *blocks[0].parameters(), *blocks[1].parameters()]
        got, wanted = list(detail_fused.fused_stream(x, blocks))[-1], blocks[1](blocks[0](x))
        upstream = torch.randn_like(x)
        assert relative_error(got, wanted) < tolerance
        for a, b in zip(*(torch.autograd.grad(y, inputs, upstream) for y in (got, wanted)), strict=True):
            assert relative_error(a, b) < tolerance

    ours, reference, tiles = roughen(CDNet(48, 2, 2)).to(device), ReferenceCDNet(48, 2, 2).to(device), textured(2, 128)
    reference.load_state_dict(ours.state_dict())
    regional, large = roughen(RegionalCDNet(48, 2, 1)).to(device), textured(1, 256).to(device)
    regions = regional(large)
    gpu.is_fast, gpu.compile_function = (lambda x: True), (lambda function: function)
    if device == "cpu":
        gpu.FAST_DTYPE = torch.float32  # the interpreter has no bfloat16
    with torch.inference_mode():
        assert detail._kernels_work(torch.device(device))
    got, wanted = ours(tiles.to(device)), reference.from_tiles(tiles.to(device))
    assert relative_error(got, wanted) < tolerance
    upstream = torch.randn_like(got)
    torch.autograd.backward([got, wanted], [upstream, upstream])
    for name, parameter in ours.named_parameters():
        assert relative_error(parameter.grad, reference.get_parameter(name).grad) < 10 * tolerance, name

    with torch.no_grad():
        assert relative_error(regional(large), regions) < tolerance


@pytest.mark.gpu
def test_outputs_and_gradients_equal_the_reference():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    code = f"from tests.models.test_kernels import compare_with_reference; compare_with_reference({device!r})"
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu")), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("name", ["attention_forward", "attention_backward", "mlp_forward", "mlp_backward"])
def test_kernels_compile_for_an_h100(name, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from cdnet.models import detail_fused, detail_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(detail_kernels, name)
    types = {"B": "*fp32", "DW": "*fp32", "n_rows": "i32", "G": "constexpr"}
    signature = {argument: types.get(argument, "*bf16") for argument in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {"G": detail_fused.CELLS_AT_ONCE})
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": detail_fused.WARPS, "num_stages": 1})
    assert "mma" in compiled.asm["ptx"]  # the products run on tensor cores


def reference_in_bfloat16(x, blocks):
    with torch.autocast("cpu", torch.bfloat16):
        return blocks[0](x)


@pytest.fixture
def kernel_problem(monkeypatch):
    """What the self-check says of a stand-in for the kernels."""

    def check(stand_in):
        monkeypatch.setattr("cdnet.models.detail_fused.fused_stream", lambda x, blocks: [stand_in(x, blocks)])
        return detail._kernel_problem.__wrapped__(torch.device("cpu"))

    return check


def test_the_self_check_allows_the_rounding_of_bfloat16(kernel_problem):
    assert kernel_problem(reference_in_bfloat16) is None


@pytest.mark.parametrize("fault", ["every cell", "after a program's first pass", "the last cell"])
def test_the_self_check_finds_wrong_cells(fault, kernel_problem):
    from cdnet.models import detail_fused

    first_pass = detail_fused.MLP[0].programs_per_multiprocessor * detail_fused.CELLS_AT_ONCE
    first_wrong = {"every cell": 0, "after a program's first pass": first_pass, "the last cell": -1}[fault]

    def skipping(x, blocks):
        return torch.cat([reference_in_bfloat16(x, blocks)[:first_wrong], x[first_wrong:]])

    assert "relative error" in kernel_problem(skipping)


def test_kernels_that_fail_the_self_check_are_not_used(monkeypatch):
    monkeypatch.setattr(detail, "_kernel_problem", lambda device: "their relative error is 1")
    with pytest.warns(UserWarning, match="relative error"):
        assert not detail._kernels_work(torch.device("cpu"))


def test_a_gpu_that_cannot_compile_runs_pytorchs_blocks(monkeypatch):
    def no_compiler(function):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(gpu, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(gpu, "compile_function", no_compiler)
    monkeypatch.setattr(gpu, "_compile_problem", gpu._compile_problem.__wrapped__)
    with pytest.warns(UserWarning, match="C compiler"):
        assert not gpu.can_compile(torch.device("cpu"))
