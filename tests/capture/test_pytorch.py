"""PyTorch beyond plain operators: modules, modes, extensions, and tensors that a proxy cannot stand for."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.capture.support import agrees, compiled, graphs, ramp, reasons
from tests.programs.cases import same


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_pre_hook(lambda module, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    layer.register_forward_hook(lambda module, args, output: output * 2)
    return layer


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.named = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Tanh()})
        self.stack = nn.Sequential(nn.ReLU(), nn.Linear(4, 4), nn.GELU())
        self.gains, self.shifts = nn.ParameterList([torch.ones(4)]), nn.ParameterDict({"s": torch.ones(4)})
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        for layer in self.named.values():
            x = layer(x)
        self.calls += 1
        self.last = x.detach()
        penalty = sum(p.square().sum() for p in self.parameters())
        return nn.Softmax(dim=-1)(self.stack[1:](x)) * self.gains[-1] + self.shifts["s"] * self.calls + penalty


MODULES = {
    "containers": Containers,
    "hooks": hooked,
    "batch norm": lambda: nn.BatchNorm1d(3),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 2)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 2)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5),
    "lstm": lambda: nn.LSTM(4, 2, 2, bidirectional=True),
    "gru": lambda: nn.GRU(4, 2),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_as_it_does_eagerly(name):
    seen = []
    for wrap in (lambda model: model, lambda model: compiled(model, fullgraph=True)):
        torch.manual_seed(0)
        model = wrap(MODULES[name]())
        outputs = [model(ramp(2, 3, 4) / 9) for _ in range(3)]
        (outputs[-1][0]).square().sum().backward()
        seen.append((outputs, dict(model.state_dict()), [p.grad for p in model.parameters()]))
    assert same(*seen) is None
    assert graphs(model)


def test_a_lazy_module_initialises_itself_and_is_then_captured():
    model = nn.Sequential(nn.LazyLinear(2), nn.Tanh())
    fast = compiled(model)
    assert same([fast(ramp(3)), fast(ramp(3))], [model(ramp(3))] * 2) is None
    assert "linear" in graphs(fast)[-1].fx.code


@pytest.mark.parametrize("pause", [False, True])
@pytest.mark.parametrize(
    "modes",
    [
        [torch.no_grad],
        [torch.inference_mode],
        [lambda: torch.autocast("cpu", torch.bfloat16)],
        [torch.no_grad, torch.enable_grad],
        [torch.no_grad, torch.inference_mode],
        [lambda: torch.autocast("cpu"), torch.inference_mode],
        [lambda: torch.autocast("cpu"), lambda: torch.autocast("cpu", enabled=False)],
    ],
)
def test_modes_hold_inside_their_blocks_only(modes, pause):
    def within(x, weight, remaining):
        if not remaining:
            return [(x @ weight).t() if not pause or x.sum() > 0 else None]
        with remaining[0]():
            inside = within(x, weight, remaining[1:])
        return [*inside, x @ weight]

    weight = ramp(2, 2).requires_grad_()
    fast = compiled(lambda x: within(x, weight, modes))
    for _ in range(2):
        got, want = fast(ramp(2, 2)), within(ramp(2, 2), weight, modes)
        assert same(got, want) is None
        assert [each.is_inference() for each in got] == [each.is_inference() for each in want]
        weight.data.add_(8)  # A cast that autocast has cached must not outlive its block.
    assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")) == (
        True,
        False,
        False,
    )
    assert len(graphs(fast)) == 1 + pause


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_callers_mode_is_guarded(mode):
    layer = nn.Linear(2, 2)

    def f(x):
        y = layer(x).view(-1)
        return y, y.requires_grad, y.dtype, torch.ones(1).device

    fast, x = compiled(f), ramp(2, 2)
    fast(x)
    with mode():
        assert same(fast(x), f(x)) is None
    assert len(graphs(fast)) == 2


def test_distributions():
    def f(logits):
        normal = torch.distributions.Normal(logits, logits.exp(), validate_args=True)
        choice = torch.distributions.Categorical(logits=logits)
        return (
            normal.log_prob(normal.rsample()),
            choice.log_prob(choice.sample()),
            torch.distributions.kl_divergence(normal, normal),
        )

    fast = agrees(f, ramp(2, 3) / 6)
    with pytest.raises(ValueError, match="Expected parameter loc"):
        fast(ramp(2, 3) * torch.nan)


@torch.library.custom_op("capture_tests::described", mutates_args=["total"])
def described(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total.add_(1)
    return torch.from_numpy(x.numpy() * 2)


described.register_fake(lambda x, total: torch.empty_like(x))


@torch.library.custom_op("capture_tests::undescribed", mutates_args=[])
def undescribed(x: torch.Tensor) -> torch.Tensor:
    return x * 3


def test_custom_operators():
    agrees(lambda x, total: described(x, total) + torch.ops.capture_tests.described(x, total), ramp(2), ramp(1))
    fast = agrees(lambda x: undescribed(x) + 1, ramp(2), breaks=1)
    assert "register_fake" in history_of(fast).breaks[0].hint


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


def test_an_autograd_function_stays_in_the_graph_with_its_own_backward():
    fast = agrees(lambda x: Reverse.apply(x * 2, 3).square().sum(), ramp(2))
    x = ramp(2).requires_grad_()
    fast(x).backward()
    assert x.grad.tolist() == [-24, -48]
    assert (len(graphs(fast)), reasons(fast)) == (2, [])


def test_cond():
    def f(x, pred):
        return torch.cond(pred, lambda v: (v.sin(),), lambda v: (v.sqrt(),), (x,))[0]

    fast = compiled(f, fullgraph=True)
    for pred in (torch.tensor(True), torch.tensor(False), False):
        assert same(fast(ramp(2), pred), ramp(2).sin() if pred else ramp(2).sqrt()) is None
    assert len(graphs(fast)) == 2
    x = torch.tensor([-1.0], requires_grad=True)
    fast(x, torch.tensor(True)).backward()
    assert same(x.grad, x.detach().cos()) is None  # The branch not taken would have made it NaN.


def test_older_and_rarer_spellings():
    def f(x, array, mask):
        y = x + torch.LongTensor([1, 2]) + torch.Tensor(2).zero_() + torch.from_numpy(array).float()
        y[mask] = x[:1] * isinstance(x, torch.FloatTensor)
        with sdpa_kernel(SDPBackend.MATH), torch.profiler.record_function("attend"):
            attended = F.scaled_dot_product_attention(*[y.view(1, 1, 2, 1)] * 3)
        return attended, y.mode(0).values, torch.__version__ >= "2.0"

    fast, array, mask = compiled(f, fullgraph=True), np.ones(2), torch.tensor([False, True])
    for _ in range(2):
        assert same(fast(ramp(2), array, mask), f(ramp(2), array, mask)) is None
        array += 1
    assert len(graphs(fast)) == 1
    assert torch.backends.cuda.flash_sdp_enabled()


def test_one_hot_checks_its_classes():
    fast = agrees(lambda x: F.one_hot(x.t(), 3), torch.tensor([[0, 2], [1, 1]]))
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        fast(torch.tensor([[0, 3], [1, 1]]))


def test_an_operator_that_takes_no_symbolic_sizes_fixes_them():
    lstm = nn.LSTM(4, 2)
    with torch.no_grad():
        agrees(lambda x: lstm(x)[0] * 2, ramp(5, 3, 4), dynamic=True)


@pytest.mark.parametrize("pool", [nn.MaxPool1d(2), partial(F.max_pool1d, kernel_size=3, stride=1, padding=1)])
def test_pooling_gives_eagers_strides(pool):
    agrees(lambda x: (y := pool(x.transpose(1, 2)), y.stride()), ramp(2, 6, 3))


def test_resizing_keeps_sizes_symbolic():
    def f(x):
        return F.interpolate(x, size=(x.shape[2] * 2, 5), mode="bilinear")

    fast = compiled(f, dynamic=True)
    for height in (4, 6, 9):
        assert same(fast(ramp(1, 2, height, 3)), f(ramp(1, 2, height, 3))) is None
    assert len(graphs(fast)) == 1


def test_is_compiling_is_true_and_noted():
    fast = compiled(lambda x: x + torch.compiler.is_compiling())
    assert fast(ramp(1)).item() == 2
    assert "is_compiling() was true" in history_of(fast).notes[0]
    assert not torch.compiler.is_compiling()


def test_a_subclass_keeps_its_meaning():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(torch.cos if function is torch.sin else function, types, args, kwargs)

    fast = compiled(lambda x, y: (torch.sin(x), y + 1))
    fast(ramp(2), ramp(2))
    result, _ = fast(ramp(2).as_subclass(Loud), ramp(2))
    assert type(result) is Loud
    assert result.tolist() == ramp(2).cos().tolist()
    assert "Loud" in reasons(fast)[0]
    assert graphs(fast)


def test_a_sparse_tensor_is_a_break():
    fast = compiled(lambda a, x: torch.mm(a, x) + 1)
    for a in (torch.eye(2), torch.eye(2).to_sparse()):
        assert same(fast(a, ramp(2, 2)), ramp(2, 2) + 1) is None
    assert "not laid out densely" in reasons(fast)[0]


def test_modes_and_transforms_see_every_operator():
    class Negate(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (torch.neg if function is torch.sin else function)(*args, **kwargs or {})

    def inside(x):
        with Negate():
            y = torch.sin(x + 1)
        return torch.sin(y)

    fast, x = compiled(lambda x: torch.sin(x)), ramp(2)
    fast(x)
    with Negate():
        assert fast(x).tolist() == [-1, -2]
    assert same(torch.func.vmap(fast)(ramp(3, 2)), ramp(3, 2).sin()) is None
    assert ["Negate" in reasons(fast)[0], "torch.func" in reasons(fast)[1]] == [True, True]
    assert same(compiled(inside)(x), inside(x)) is None


def test_inputs_are_mutated_in_place():
    def f(x, y):
        x[0] = 5
        y.view(-1)[1:] *= x[:3]
        F.relu(x, inplace=True)
        torch.add(x, 1, out=x)
        return x

    fast, x = agrees(f, ramp(4) - 2, ramp(2, 2)), ramp(4)
    assert fast(x, ramp(2, 2)) is x
    agrees(lambda x: x.unsqueeze_(0) + x.dim(), ramp(2), breaks=1)


def test_every_node_has_an_origin_and_an_example():
    def f(model, x):
        hidden = model(x)
        return hidden.max(0).values

    fast = compiled(f)
    fast(nn.Sequential(nn.Linear(2, 2)), ramp(3, 2))
    nodes = {node.name: node for node in graphs(fast)[0].fx.graph.nodes}
    assert list(nodes)[:4] == ["x", "model_0_weight", "model_0_bias", "linear"]
    origin = nodes["linear"].meta["origin"]
    assert (origin.module, origin.variable, [span.function for span in origin.stack]) == (
        "model.0",
        "hidden",
        ["f", "forward", "forward"],
    )
    assert nodes["linear"].meta["example_value"].shape == (3, 2)
    assert all(node.meta["origin"].stack and "example_value" in node.meta for node in nodes.values())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_users_triton_kernels(device):
    """In a process of its own, as Triton chooses between its interpreter and its compiler on import."""
    pytest.importorskip("triton")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    command = [sys.executable, "-m", "tests.capture.triton_programs", device]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_tensor_from_inference_mode_cannot_be_written_outside_it():
    fast = lab.compile(lambda x: x.add_(1))
    assert fast(torch.ones(3)).tolist() == [2, 2, 2]
    with torch.inference_mode():
        frozen = torch.ones(3)
    with pytest.raises(RuntimeError, match="inference tensor"):
        fast(frozen)
    assert graphs(fast)


def test_a_write_to_a_view_of_a_leaf_raises_and_blames_no_back_end():
    fast = lab.compile(lambda x: x.add_(1))
    assert fast(torch.ones(3, requires_grad=True) * 1).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="view of a leaf"):
        fast(torch.ones(3, requires_grad=True)[:])
    assert graphs(fast)
