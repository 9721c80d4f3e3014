"""Programs that launch Triton kernels of their own. test_pytorch.py runs this file, with a device as its argument."""

import sys

import torch
import triton
import triton.language as tl

import compiler_lab as lab
from tests.capture.support import agrees, graphs, ramp


@triton.jit
def scale_into(source, target, count, factor, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    destination = target + offsets
    tl.store(destination, tl.load(source + offsets, mask=offsets < count) * factor, mask=offsets < count)


def tuned(device):
    blocks = (16, 32) if device == "cuda" else (16,)  # Choosing between several needs a GPU to time them on.
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=["count"])(scale_into)


def scaled(x, factor):
    out = torch.empty_like(x)
    scale_into[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), factor, BLOCK=16)
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scaled(x, 3.0)

    @staticmethod
    def backward(ctx, grad):
        return scaled(grad.contiguous(), 3.0)


@torch.library.triton_op("capture_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(scale_into)[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), 3.0, BLOCK=16)
    return out


def main(device):
    x, kernel = ramp(40).to(device), tuned(device)

    def overwrite(x, target):
        before = target + 1
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.sin(), target, x.numel(), 2.0)
        return target - before

    for backend in ("eager", "lab"):
        fast = agrees(lambda x: scaled(x + 1, 2.0).cos(), x, backend=backend, dynamic=True)
        torch.testing.assert_close(fast(x[:23]), ((x[:23] + 1) * 2).cos())
        (segment,) = graphs(fast)
        (launch,) = [node for node in segment.fx.graph.nodes if "user_kernel" in node.name]
        assert [[node.name for node in group] for group in launch.args[1:3]] == [["add"], ["empty_like"]]
        assert "def scale_into" in segment.user_kernels[0].source
        assert ("ptx" in segment.user_kernels[0].assembly) == (device == "cuda")
        agrees(overwrite, x, x * 5, backend=backend)
        if device == "cuda" or torch.__version__ >= "2.14":  # An older wrap_triton refuses Triton's interpreter.
            agrees(lambda x: triple(x) + 1, x, backend=backend)
        agrees(lambda x: Scale.apply(x) + 1, x, backend=backend)
        leaf = x.clone().requires_grad_()
        agrees(lambda x: Scale.apply(x).sum(), leaf, backend=backend)(leaf).backward()
        assert leaf.grad.tolist() == [3.0] * 40

    report = lab.explain(lambda x: scaled(x + 1, 2.0).cos())(x)
    assert report.kernels and not (report.notes or report.errors or report.fallbacks)
    (theirs,) = report._document.graphs[0].user_kernels
    assert [timing.median_us > 0 for timing in report.measure(20) if timing.id in theirs.groups] == [True]


if __name__ == "__main__":
    main(sys.argv[1])
