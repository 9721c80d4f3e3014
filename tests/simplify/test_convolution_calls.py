"""The layout, the rank and the bias of the convolutions that the library is asked for."""

import pytest
import torch
from torch import nn

import compiler_lab as lab
from benchmarks import checks
from benchmarks.workloads import Workload
from compiler_lab.simplify import transposed_convolution
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import Engine, rules_fired


def rules_for(engine, layer, shape, **options):
    model, x = nn.Sequential(layer, nn.Tanh()).to(engine.device), torch.randn(shape, device=engine.device)
    fast = lab.compile(model, fullgraph=True, **options)
    assert_agrees(with_gradients([x.requires_grad_(), *model.parameters()], x), fast, model)
    return rules_fired(*engine.graphs(fast))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2),
        lambda: nn.Conv1d(4, 4, 5, groups=4, bias=False),
        lambda: nn.ConvTranspose1d(4, 6, 3, stride=2, padding=1, output_padding=1),
    ],
)
def test_a_sequence_runs_as_an_image_on_a_cpu(build, dynamic):
    assert "channels-last" in rules_for(Engine("cpp"), build(), (2, 4, 19), dynamic=dynamic)


TRANSPOSED = {
    "as wide as its stride": (lambda: nn.ConvTranspose2d(4, 6, 2, 2), (2, 4, 5, 7)),
    "uneven phases": (lambda: nn.ConvTranspose2d(4, 6, (3, 5), (2, 3), (1, 2), (1, 2)), (2, 4, 5, 7)),
    "phases with no tap": (lambda: nn.ConvTranspose2d(4, 6, (1, 2), 3, 0, 2, bias=False), (1, 4, 5, 7)),
    "one side with no stride": (lambda: nn.ConvTranspose2d(4, 6, 4, (1, 2), 3), (2, 4, 5, 7)),
    "a sequence": (lambda: nn.ConvTranspose1d(4, 6, 4, 2, 1), (2, 4, 9)),
    "a volume": (lambda: nn.ConvTranspose3d(4, 6, 3, 2, 1, 1), (2, 4, 3, 4, 5)),
}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(transposed_convolution, "_FEWEST_MULTIPLICATIONS", 0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_one_runs_by_phases(at_any_size, name, dynamic):
    build, shape = TRANSPOSED[name]
    assert "transposed-by-phases" in rules_for(Engine("cpp"), build(), shape, dynamic=dynamic)


def test_an_infinity_reaches_only_the_places_that_its_taps_do(at_any_size):
    x, weight = torch.randn(1, 4, 5, 7), torch.rand(4, 6, 3, 3) + 0.5
    x[0, 1, 2, 3] = torch.inf
    compiled = Engine("cpp").check(lambda x, w: torch.conv_transpose2d(x, w, None, 2), x, weight)
    assert "transposed-by-phases" in rules_fired(compiled)


@pytest.mark.parametrize("engine", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: nn.Conv1d(4, 300, 1), (2, 4, 9)), (lambda: nn.ConvTranspose2d(4, 6, 3, 2), (2, 4, 5, 7))],
)
def test_beside_triton_our_kernels_add_the_bias(engine, build, shape):
    assert "bias-in-passing" in rules_for(engine, build(), shape)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv1d(16, 16, 4, groups=16), (8, 16, 9000)),
        (lambda: nn.Conv2d(16, 16, 5, groups=16), (8, 16, 96, 96)),
        (lambda: nn.Conv3d(16, 16, 1, groups=16), (4, 16, 25, 25, 25)),
    ],
)
def test_long_sums_for_depthwise_weights_are_as_accurate_as_eagers_on_a_cpu(build, shape):
    layer, x = build(), torch.randn(shape)
    direction = torch.randn(layer(x).shape)
    workload = Workload(lambda x: (layer(x) * direction).sum(), (x,), [layer.weight])
    fast = lab.compile(workload.fn, fullgraph=True)
    assert checks.is_right(*checks.check(workload, fast))
    checks.require_kernels(lab.report_of(fast))
