"""Whole models get eager's gradients, and learn as they do in eager."""

import copy

import pytest
import torch
import torch.nn.functional as F

import compiler_lab as lab
from benchmarks import checks
from benchmarks.workloads import WORKLOADS
from compiler_lab.api import history_of
from tests.operators.compare import assert_matches
from tests.operators.float64 import in_float64
from tests.programs.zoo import ZOO, tensors

QUICK = [
    "hf/BertForMaskedLM",
    "hf/T5ForConditionalGeneration",
    "other/unet",
    "other/vae",
    "other/nn_lstm_language_model",
]
# Rounding decides on which side of a ReLU one element falls, in eager too, so eager must call the kernels that we do.
AT_A_KINK = {"other/retinanet_resnet50_fpn"}


def gradients(net, model, args, kwargs):
    torch.manual_seed(0)
    outputs = [y for y in tensors(net(*args, **kwargs)) if y.requires_grad]
    if not outputs:
        pytest.skip("eager cannot differentiate it")
    loss = sum((y.nan_to_num(0, 0, 0) * torch.linspace(-1, 2, y.numel()).view(y.shape)).mean() for y in outputs)
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ZOO])
def test_zoo_gradients(name):
    model, args, kwargs = ZOO[name]()
    if name in AT_A_KINK:
        model.to(memory_format=torch.channels_last)
    try:
        expected = gradients(model, model, args, kwargs)
    except RuntimeError:
        pytest.skip("eager cannot differentiate it")
    fast = lab.compile(model)
    actual = gradients(fast, model, args, kwargs)
    graphs = [segment.compiled for segment in history_of(fast).segments if segment.compiled]
    notes = [note for graph in graphs for note in graph.notes]
    assert not lab.report_of(fast).errors
    assert not notes and any(kernel.phase == "backward" for kernel in lab.report_of(fast).kernels)
    assert [g is None for g in actual] == [g is None for g in expected]
    assert_matches(joined(actual), joined(expected), lambda: joined(in_float64(gradients, model, model, args, kwargs)))


def joined(found):
    """Most parameters are too small for one alone to show how large rounding errors are."""
    return torch.cat([g.flatten() for g in found if g is not None])


TRAINING = [name for name in WORKLOADS if name.startswith("train/") or name.endswith("_train")]


@pytest.mark.parametrize(
    "name", [n if n.startswith("kernel/") else pytest.param(n, marks=pytest.mark.slow) for n in TRAINING]
)
def test_workload_gradients(name):
    """On a GPU, `benchmarks.run` makes the same check."""
    workload = WORKLOADS[name]("cpu")
    fast = lab.compile(workload.fn)
    checks.check(workload, fast)
    report = lab.report_of(fast)
    assert not report.errors and not report.fallbacks and any(kernel.phase == "backward" for kernel in report.kernels)


def small_gpt():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=32,
        n_positions=16,
        n_embd=32,
        n_layer=2,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        use_cache=False,
    )
    ids = (torch.randint(32, (200, 8, 1)) + torch.arange(16) * 3) % 32
    return transformers.GPT2LMHeadModel(config), lambda net, step: net(input_ids=ids[step], labels=ids[step]).loss


def small_resnet():
    from torchvision.models.resnet import BasicBlock

    nn = torch.nn
    body = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), BasicBlock(8, 8), BasicBlock(8, 8)]
    labels = torch.randint(4, (200, 16))
    images = torch.randn(4, 3, 12, 12)[labels] + torch.randn(200, 16, 3, 12, 12)
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    return model, lambda net, step: F.cross_entropy(net(images[step]), labels[step])


@pytest.mark.parametrize("build", [small_gpt, small_resnet])
def test_two_hundred_steps_follow_eagers_loss_curve(build):
    torch.manual_seed(0)
    model, loss_at = build()
    fast, curves = lab.compile(copy.deepcopy(model)), []
    for net in (fast, model):
        optimizer, losses = torch.optim.SGD(net.parameters(), 0.02, momentum=0.9), []
        for step in range(200):
            optimizer.zero_grad()
            (loss := loss_at(net, step)).backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(torch.tensor(losses))
    torch.testing.assert_close(curves[0][:10], curves[1][:10], rtol=1e-4, atol=1e-5)
    # Rounding grows as training goes on, so the rest is compared twenty steps at a time.
    torch.testing.assert_close(*(curve.view(10, 20).mean(1) for curve in curves), rtol=0.05, atol=0.02)
    assert curves[0][-20:].mean() < curves[0][:20].mean() / 2
    report = lab.report_of(fast)
    assert (
        len(report.graphs) == 1 and not report.errors and any(kernel.phase == "backward" for kernel in report.kernels)
    )
