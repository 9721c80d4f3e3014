"""Convolutions that run as matrix products on the CPU."""

import pytest
import torch
from torch import nn

import compiler_lab as lab
from tests.operators.compare import assert_agrees, with_gradients

LAYERS = {
    "pointwise": (lambda: nn.Conv2d(16, 24, 1), 0),
    "strided": (lambda: nn.Conv2d(16, 24, 1, stride=2, bias=False), 1),
    "padded": (lambda: nn.Conv2d(16, 24, 1, padding=1), 1),
    "few pixels": (lambda: nn.Conv2d(16, 80, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), 1),
    "many pixels": (lambda: nn.Conv2d(16, 24, 3, padding=1), 2),
    "grouped": (lambda: nn.Conv2d(16, 32, 1, groups=2), 2),
    "transposed": (lambda: nn.ConvTranspose2d(16, 24, 1), 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_are_eagers(name, dynamic):
    build, library_calls = LAYERS[name]
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.Tanh(), build())
    fast, x = lab.compile(model, dynamic=dynamic), torch.randn(2, 16, 5, 7, requires_grad=True)
    assert_agrees(with_gradients([x, *model.parameters()], x), fast, model)
    report = lab.report_of(fast)
    assert report.kernels and not report.errors and not report.fallbacks
    assert sum("convolution" in call for call in report.library_calls) == library_calls


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("channels", [3, 4])
def test_the_gradient_of_a_strided_layer_with_few_channels_and_no_window(kind, channels):
    """Channels-last, oneDNN writes past its workspace here, which spoils the gradient or ends the process."""
    sides = (48, channels) if kind is nn.ConvTranspose2d else (channels, 48)
    layers = nn.ModuleList([kind(*sides, 1, stride=2), kind(*sides, 3, stride=2, padding=1)])
    x = torch.randn(8, sides[0], *([1024] if kind is nn.Conv1d else [32, 32]))

    def fn(x):
        return (layers[0](x) + layers[1](x)).tanh()

    fast = lab.compile(fn)
    for _ in range(3):
        assert_agrees(with_gradients(list(layers.parameters()), x), fast, fn)
    report = lab.report_of(fast)
    assert report.kernels and not report.errors
