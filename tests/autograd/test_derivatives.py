"""Derivatives inside a graph: `torch.func`, forward mode, `requires_grad_` and `torch.autograd.grad`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.autograd import forward_ad, grad
from torch.func import functional_call, hessian, jacfwd, jacrev, jvp, vjp, vmap

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.capture.support import graphs, reasons
from tests.operators.compare import gradients, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # PyTorch's forward mode uses it.


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


def observe(fn, net, x):
    torch.manual_seed(1)
    returned = tensors_in(fn(net, x))
    layouts = [(y.requires_grad, y.stride()) for y in returned]
    return returned, layouts, gradients(returned, [x, *net.parameters()])


def agree(fn, count=1, backend="prims", rows=(5, 5), **options):
    """With that many graphs, and unless told otherwise no break. Results are differentiated from outside too."""
    fast, net = lab.compile(fn, backend=backend, **{"fullgraph": True, **options}), network()
    for x in (randn(n, 3, requires_grad=True) for n in rows):
        torch.testing.assert_close(observe(fast, net, x), observe(fn, net, x), equal_nan=True)
    assert len(graphs(fast)) == count and not any(x.compiled.notes or x.compiled.fallbacks for x in graphs(fast))
    return fast


def per_sample_norms(net, x):
    def loss(weights, row, label):
        return F.cross_entropy(functional_call(net, weights, row[None]), label[None])

    labels = (x[:, 0] > 0).long()
    found = vmap(torch.func.grad(loss), (None, 0, 0))(dict(net.named_parameters()), x, labels)
    return sum(each.flatten(1).square().sum(1) for each in found.values())


def residual(net, x):
    x = x.detach().requires_grad_()
    u = net(x)
    (first,) = grad(u.sum(), x, create_graph=True)
    (second,) = grad(first[:, 0], x, torch.ones_like(u[:, 0]), create_graph=True)
    return (first[:, 1] + u[:, 0] * first[:, 0] - second[:, 0]).square().mean()


def pulled_back(net, x):
    y, pull = vjp(net, x)
    return pull(y), pull(y * 2)


def dual(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, x + 1))).tangent


def adapted(net, x):
    steps = grad(net(x).square().sum(), list(net.parameters()), create_graph=True)
    weights = {name: p - 0.1 * step for (name, p), step in zip(net.named_parameters(), steps, strict=True)}
    return functional_call(net, weights, x)


def forces(net, x):
    x = x.detach()
    x.requires_grad = True
    energy = net(x).sum()
    return energy.detach(), -grad(energy, x)[0]


def of_no_input(net, x):
    x = x.detach().requires_grad_()
    return grad(x.sin().sum(), x, create_graph=True)


class Tripled(torch.autograd.Function):
    """A square whose derivative is not the true one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0]


PROGRAMS = {
    "vmap": lambda net, x: vmap(lambda row: net(row.add(1).relu_()) @ row[:2], out_dims=-1, chunk_size=2)(x),
    "random": lambda net, x: vmap(lambda row: F.dropout(row), randomness="different")(x),
    "one_hot": lambda net, x: vmap(lambda row: F.one_hot(row.argmax(), 3) * row)(x),
    "aux": lambda net, x: torch.func.grad_and_value(lambda x: (net(x).sum(), {"x": x * 2}), has_aux=True)(x),
    "jvp": lambda net, x: jvp(net, (x,), (x * 2,)),
    "absent tangent": lambda net, x: jvp(lambda y: y * x.detach() + 1, (x.detach() / 0,), (x.detach(),)),
    "jacrev": lambda net, x: vmap(jacrev(net))(x),
    "jacfwd": lambda net, x: jacfwd(jacfwd(net))(x[0]),
    "hessian": lambda net, x: vmap(hessian(lambda row: net(row).sum()))(x),
    "functional": lambda net, x: torch.autograd.functional.jacobian(net, x[0] * 2, create_graph=True),
    "function": lambda net, x: grad(Tripled.apply(net(x)).sum(), x, create_graph=True),
    "batched function": lambda net, x: vmap(torch.func.grad(lambda row: Tripled.apply(net(row)).sum()))(x),
    "unused": lambda net, x: grad(x.sin().sum(), [x, net[0].bias], create_graph=True, materialize_grads=True)[1] + 1,
    **{fn.__name__: fn for fn in (per_sample_norms, pulled_back, dual, adapted, forces, of_no_input)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_one_graph(name):
    agree(PROGRAMS[name])


# Older releases take no symbolic batch in a Jacobian.
@pytest.mark.parametrize("fn", [PROGRAMS["hessian" if torch.__version__ >= "2.14" else "jvp"], residual])
def test_generated_kernels_run_both_ways_at_any_size(fn):
    (segment,) = graphs(agree(fn, backend="lab", dynamic=True, rows=(5, 7)))
    assert {kernel.phase for kernel in segment.compiled.kernels} == {"forward", "backward"}


def test_a_gradient_of_each_sample_is_never_in_memory(engine):
    net = network().to(engine.device)
    fast = lab.compile(per_sample_norms, fullgraph=True)
    x = randn(6, 3, device=engine.device)
    torch.testing.assert_close(fast(net, x), per_sample_norms(net, x))
    assert "aten.bmm" not in engine.graphs(fast)[0].library_calls


def test_functional_call_leaves_the_module_alone():
    net, x = network(), randn(5, 3)
    before = list(net.parameters())
    (segment,) = graphs(agree(adapted))
    lab.compile(adapted, backend="eager")(net, x)
    assert all(a is b for a, b in zip(before, net.parameters(), strict=True))
    assert len(segment.fx.graph.output_node().args[0]) == 1


def test_a_break_inside_a_transform_has_its_own_line_and_cause():
    def row_by_row(row):
        lab.graph_break()
        return row * 2

    fast = agree(lambda net, x: vmap(row_by_row)(net(x)) + 1, count=2, fullgraph=False)
    (found,) = history_of(fast).breaks
    assert found.line == row_by_row.__code__.co_firstlineno + 1
    assert "asks for a graph break" in found.reason and "vmap runs eagerly" in found.reason


def test_a_pull_back_that_outlives_the_graph():
    x = randn(3)
    fast = lab.compile(lambda x: vjp(torch.sin, x * 2)[1], backend="eager")
    torch.testing.assert_close(fast(x)(x), ((x * 2).cos() * x,))
    assert ["still needed after the graph" in reason for reason in reasons(fast)] == [True]


@pytest.mark.parametrize("backend", ["eager", "prims"])
def test_a_failure_inside_a_transform_leaves_it(backend):
    def pick(x, at):
        return vmap(lambda row, n: jvp(lambda row: row.gather(0, n[None]), (row,), (row,))[1])(x, at)

    fast, x = lab.compile(pick, backend=backend, fullgraph=True), randn(2, 3)
    with pytest.raises(RuntimeError, match="out of bounds"):
        fast(x, torch.tensor([0, 7]))
    torch.testing.assert_close(fast(x, torch.tensor([0, 1])), pick(x, torch.tensor([0, 1])))
    assert [segment.calls for segment in graphs(fast)] == [2]


def test_what_eager_refuses_is_refused():
    def slope(x):
        return torch.func.grad(torch.sum)(x)

    fast = lab.compile(slope, backend="eager")
    fast(randn(3))
    with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="saved tensor hooks"):
        fast(randn(3))

    def checked(row):
        assert row.isfinite().all()
        return row

    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        lab.compile(vmap(checked), backend="eager")(randn(2, 3))


def test_a_history_from_before_the_graph_counts():
    def slope(x, other):
        return grad((x * other).sum(), x, create_graph=True)[0]

    fast, x = lab.compile(slope, backend="prims", fullgraph=True), randn(3, requires_grad=True)
    for other in (randn(3, requires_grad=True), x.sin()):
        torch.testing.assert_close(fast(x, other), slope(x, other))
    assert "computed before this graph" in history_of(fast).notes[0]
    x.register_hook(lambda gradient: gradient * 2)
    torch.testing.assert_close(fast(x, other := randn(3, requires_grad=True)), other * 2)


def test_a_leaf_that_the_program_keeps_gets_its_gradient():
    def made(x):
        leaf = (x + 1).requires_grad_()
        return leaf, grad(leaf.sin().sum(), leaf, create_graph=True)[0]

    leaf, slope = lab.compile(made, backend="prims", fullgraph=True)(randn(3))
    slope.sum().backward()
    torch.testing.assert_close(leaf.grad, -leaf.detach().sin())


def test_a_history_that_was_used_up_cannot_be_used_again():
    def energy_and_force(net, x):
        x = x.detach().requires_grad_()
        energy = net(x).sum()
        return energy, grad(energy, x)

    energy, _ = lab.compile(energy_and_force, backend="prims", fullgraph=True)(network(), randn(5, 3))
    with pytest.raises(RuntimeError, match="a second time"):
        energy.backward()


def test_a_further_derivative_from_outside():
    def with_slope(net, x):
        u = net(x).tanh()
        return u, grad(u.square().sum(), x, create_graph=True)[0]

    def third(fn):
        u, slope = fn(net, x)
        u.retain_grad()
        (second,) = grad(slope.square().sum() + u.sum(), x, create_graph=True)
        return second, grad(second.square().sum(), net[0].weight)

    net, x = network(), randn(5, 3, requires_grad=True)
    torch.testing.assert_close(third(fast := lab.compile(with_slope, backend="prims")), third(with_slope))
    assert len(graphs(fast)) == 1


def test_check_and_explain_follow_it():
    net, x = network(), randn(5, 3)
    assert lab.check(per_sample_norms)(net, x).ok
    report = lab.explain(residual)(net, x)
    assert not report.errors and not report.breaks and "gradients" in report.graphs[0].stages["fx"]


def test_item_under_vmap_raises_as_in_eager_and_is_the_only_break():
    fast = lab.compile(vmap(lambda x: x * x.sum().item()), backend="prims")
    with pytest.raises(RuntimeError, match="vmap"):
        fast(randn(3, 2))
    (found,) = lab.report_of(fast).breaks
    assert "vmap forbids" in found.reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_python_numbers_under_a_vmap_within_a_vmap(engine, dtype):
    def pairs(x):
        return vmap(vmap(lambda a, b: (a * 2 + 0.1 - b / 3, a * 1e9, a + True), (None, 0)), (0, None))(x, x)

    engine.check(pairs, (randn(7) * 9).to(dtype))
