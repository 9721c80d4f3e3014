"""Compiled forwards and backwards keep autograd's whole contract."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.operators.compare import assert_agrees, with_gradients
from tests.support.engine import assert_same, listing


@pytest.fixture(autouse=True)
def seeded_with_gradients(request):
    for name in {"engine", "cpp"} & set(request.fixturenames):
        request.getfixturevalue(name)
    torch.manual_seed(0)
    with torch.enable_grad():
        yield


def leaf(*shape):
    return randn(*shape, requires_grad=True)


def trained(fast):
    """The graphs of `fast`, once it is certain that generated kernels ran both ways."""
    history = history_of(fast)
    graphs = [segment.compiled for segment in history.segments if segment.compiled]
    assert not history.errors and not any(graph.errors or graph.notes or graph.fallbacks for graph in graphs)
    assert any(graph.backward for graph in graphs)
    assert any(kernel.phase == "backward" for graph in graphs for kernel in graph.kernels)
    return graphs


def like_eager(scenario, fn, tolerance=None, **options):
    """Run `scenario` on `fn` and on its compiled form, and compare what it observes."""
    fast = lab.compile(fn, **options)
    observed = []
    for contender in (fast, fn):
        torch.manual_seed(1)
        observed.append(scenario(contender))
    torch.testing.assert_close(*observed, equal_nan=True, rtol=tolerance, atol=tolerance)
    return trained(fast)


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


def convolutions(x, a, b):
    return F.max_pool2d(F.conv2d(F.conv2d(x, a, padding=1).relu(), b), 3, 2, 1)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q * 2, k, v, is_causal=True).tanh()


PROGRAMS = {
    "pointwise": (lambda x, y: (x.sin() * y).sigmoid() / (1 + y * y), [(4, 7), (7,)]),
    "activations": (lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x), [(50,)]),
    "rectifiers": (lambda x: F.relu6(x * 5) + F.leaky_relu(x), [(50,)]),
    "softmax": (lambda x: x.softmax(0) + x.log_softmax(1), [(12, 20)]),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (24,), w, b), [(3, 5, 24), (24,), (24,)]),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [(3, 4, 5, 5), (4,), (4,)]),
    "batch norm": (batch_norm, [(4, 3, 5, 5), (3,), (3,)]),
    "convolutions": (convolutions, [(2, 3, 9, 9), (4, 3, 3, 3), (5, 4, 1, 1)]),
    "average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1), [(2, 3, 9, 8)]),
    "linear": (lambda x, w, b: F.linear(F.linear(x, w, b).tanh(), w.t()), [(2, 5, 8), (6, 8), (6,)]),
    "attention": (attention, [(2, 2, 16, 8)] * 3),
    "views": (lambda x: torch.cat([x[:, 1], x.t()[2, ::2], x.flip(0).sum(1)]).exp(), [(6, 5)]),
    "embedding": (lambda t: F.embedding(torch.arange(12, device=t.device) % 5, t, padding_idx=1).exp(), [(7, 9)]),
    "cross entropy": (lambda x: F.cross_entropy(x, torch.arange(6, device=x.device), ignore_index=2), [(6, 40)]),
    "writes": (lambda x: (x * 2).index_fill(0, torch.arange(1, device=x.device), 3.0).relu_().mul(x), [(4, 5)]),
}  # fmt: skip


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients(engine, name, dynamic, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fn, shapes = PROGRAMS[name]
    inputs = [randn(shape, device=engine.device, requires_grad=True) for shape in shapes]
    fast = lab.compile(fn, fullgraph=True, dynamic=dynamic)
    assert_agrees(with_gradients(inputs, *inputs), fast, fn)
    trained(fast)


@pytest.mark.parametrize("backend", ["aot_eager", "prims"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_of_the_earlier_stages(name, backend):
    fn, shapes = PROGRAMS[name]
    inputs, fast = [leaf(*shape) for shape in shapes], lab.compile(fn, backend=backend)
    assert_agrees(with_gradients(inputs, *inputs), fast, fn)
    (segment,) = history_of(fast).segments
    assert segment.compiled.stages[-1].name == "partition" and segment.compiled.atomic


def test_accumulation_hooks_and_tied_weights():
    def scenario(fn):
        x, w, seen = leaf(4, 4), leaf(4, 4), []
        w.register_hook(lambda grad: seen.append(grad.clone()) or grad * 2)
        for _ in range(2):
            y = fn(x, w, w)
            y.register_hook(lambda grad: grad + 1)
            y.sum().backward()
        return x.grad, w.grad, seen

    like_eager(scenario, lambda x, a, b: (x @ a).tanh() @ b.t())


def test_a_second_backward_needs_retain_graph():
    fast, x = lab.compile(lambda x: x.exp().sin().sum()), leaf(5)
    loss = fast(x)
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert_same(torch.autograd.grad(loss, x), first)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    trained(fast)


def test_outputs_that_share_nothing_are_differentiated_in_turn():
    def scenario(fn):
        a, b = leaf(3), leaf(3)
        first, second = fn(a, b)
        first.backward()
        untouched = b.grad is None
        a.detach().zero_()
        second.backward()
        return a.grad, b.grad, untouched

    like_eager(scenario, lambda a, b: (a.sin().sum(), (b * b).exp().sum()))


def test_an_unused_output_leaves_no_gradient_and_no_nan():
    def scenario(fn):
        shared, other = torch.tensor([0.0, 1.0, 4.0], requires_grad=True), leaf(3)
        fn(shared, other)[0].sum().backward()
        return shared.grad, other.grad is None

    like_eager(scenario, lambda shared, other: (shared * shared, shared.sqrt() * other))


@pytest.mark.parametrize("overwritten", ["input", "output"])
def test_overwriting_what_eager_saved_is_an_error(overwritten):
    x = leaf(5) + 0
    y = lab.compile(lambda x: x.sin().exp())(x)
    (x if overwritten == "input" else y).detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_only_an_unused_output_saved_may_be_overwritten():
    def scenario(fn):
        x, bound = leaf(5), randn(5)
        used, _ = fn(x, bound)
        bound.zero_()
        return torch.autograd.grad(used.sum(), x)

    like_eager(scenario, lambda x, bound: (x * 2, x.clamp(min=bound)))
    like_eager(scenario, lambda x, bound: ((x + bound).sin(), x * bound))


def test_what_eager_did_not_save_may_be_overwritten():
    def scenario(fn):
        w, x = leaf(5), randn(5)
        y, z = fn(w, x)
        x.zero_(), z.mul_(2)
        return torch.autograd.grad(y.sum() + z.sum(), w)

    like_eager(scenario, lambda w, x: (((z := w + x) + 1).sin(), z))


WRITTEN_THROUGH_DATA = {
    "a norm": lambda x, w, b: F.layer_norm(x, (8,), w, b).tanh() * x,
    "a chain": lambda x, w, b: (x * w).cos().sin() + b,
    "views": lambda x, w, b: (x.t()[1:] * w[1:, None]).sin() * b[1:].unsqueeze(1),
    "a quotient": lambda x, w, b: (x / (w * w + b * b)).square(),
}


@pytest.mark.parametrize("position", [1, 2])
@pytest.mark.parametrize("name", WRITTEN_THROUGH_DATA)
def test_a_write_through_data_before_the_backward_does_not_reach_what_is_recomputed(name, position):
    def scenario(fn):
        leaves = leaf(4, 8), leaf(8), leaf(8)
        loss = fn(*leaves)
        leaves[position].data.mul_(3).add_(1)
        return torch.autograd.grad(loss, leaves)

    like_eager(scenario, lambda *leaves: WRITTEN_THROUGH_DATA[name](*leaves).sum(), tolerance=1e-4)


def test_a_write_through_the_data_of_a_saved_output_does_not_reach_what_is_recomputed():
    def scenario(fn):
        y, loss = fn(x := leaf(4, 8))
        y.data.add_(1)
        return torch.autograd.grad(loss, x)

    like_eager(scenario, lambda x: (y := x.tanh(), (y + 2).sin().sum()))


def test_a_late_part_is_differentiated_though_a_weight_of_an_earlier_one_was_overwritten():
    def fn(x, w):
        hidden = x * w
        return hidden, (hidden * (w.detach() + 1)).sum()

    def scenario(fn):
        hidden, loss = fn(leaf(64, 8), w := leaf(8))
        w.detach().add_(1)
        return torch.autograd.grad(loss, hidden)

    like_eager(scenario, fn)


def test_views_of_outputs_and_inputs_follow_later_writes():
    def scenario(fn):
        w = leaf(3, 4)
        x = w * 1
        y, row, column = fn(x)
        y.mul_(3), x.mul_(5)
        return torch.autograd.grad(row.sin().sum() + column.square().sum(), w)

    like_eager(scenario, lambda x: (y := x * 2 + 1, y[1], x[:, 2]))


def test_a_view_that_lost_its_history_passes_through_a_break():
    def fn(x):
        first = (y := x * 2).unbind()[0]
        y.mul_(3)
        x.register_hook(torch.neg)
        return y.sin(), first

    fast, x = lab.compile(fn), leaf(3, 4)
    assert_same([each.detach() for each in fast(x)], [each.detach() for each in fn(x)], 1e-6)
    assert not history_of(fast).errors and any(segment.compiled for segment in history_of(fast).segments)


def test_an_input_that_needs_gradients_can_be_written_to():
    def scenario(fn):
        w = leaf(6)
        x = w * 2
        y = fn(x)
        return x, torch.autograd.grad((x * x + y).sum(), w)

    like_eager(scenario, lambda x: x.relu_().sin())


def test_gradients_cross_graph_breaks():
    def fn(x):
        y = x.sin()
        return (y * x).exp() if y.sum() > 0 else y.cos()

    graphs = like_eager(lambda fn: [torch.autograd.grad(fn(x).sum(), x) for x in (leaf(4).abs(), -leaf(4).abs())], fn)
    assert sum(bool(graph.backward) for graph in graphs) >= 2


def test_batch_norm_statistics_and_second_derivatives():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
    x, models = leaf(8, 4), [model, copy.deepcopy(model)]
    fast = lab.compile(models[0])
    for net in (fast, models[1]):
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    states = [[*net.buffers(), *(p.grad for p in net.parameters())] for net in models]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)
    trained(fast)


def test_a_second_derivative_after_an_input_was_overwritten_is_an_error():
    w, x = leaf(5), randn(5)
    y = lab.compile(lambda w, x: (w + x).sin().sum())(w, x)
    x.zero_()
    with pytest.raises(RuntimeError, match="needs its inputs as they were"):
        torch.autograd.grad(y, w, create_graph=True)


def test_a_checkpoint_around_compiled_code():
    like_eager(
        lambda fn: [
            torch.autograd.grad(checkpoint(fn, x, use_reentrant=False).sum(), x) for x in (leaf(4, 4), leaf(4, 4))
        ],
        lambda x: (x @ x).tanh() @ x,
    )


def test_autocast_with_a_gradient_scaler(engine):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4)).to(engine.device)
    x, models = randn(8, 16, device=engine.device), [model, copy.deepcopy(model)]
    fast = lab.compile(models[0])
    for net, owner in zip((fast, models[1]), models, strict=True):
        scaler, optimizer = (
            torch.amp.GradScaler(engine.device, init_scale=2.0**24),
            torch.optim.SGD(owner.parameters(), 0.1),
        )
        for _ in range(14):  # The first steps overflow, and are skipped.
            optimizer.zero_grad()
            with torch.autocast(engine.device, torch.float16):
                loss = net(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        owner.scale = scaler.get_scale()
    assert models[0].scale == models[1].scale < 2.0**24
    torch.testing.assert_close(*(list(net.parameters()) for net in models), rtol=0.01, atol=0.003)
    trained(fast)


def saved_bytes(graph):
    parts = next(stage.artifact for stage in graph.stages if stage.name == "partition")
    return sum(
        node.type.bytes for node, choice in parts.choices if choice.outcome == "saved" and node.op.name != "input"
    )


def test_pointwise_work_is_recomputed_and_each_choice_has_a_reason():
    (graph,) = like_eager(lambda fn: torch.autograd.grad(fn(x := leaf(1 << 19)).sum(), x), lambda x: x.cos().cos())
    assert saved_bytes(graph) == 0
    text = listing(graph, "partition")
    assert "saved(x)" in text and "recomputed(cos)" in text and "2.1 MB" in text
    assert {kernel.phase for kernel in graph.kernels} == {"forward", "backward"}
    assert graph.kernels[0].lines == graph.kernels[1].lines


def test_a_memory_budget_trades_saved_bytes_for_recomputation():
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.GELU())))
    sizes = []
    for budget in (1, 0.5, 0):
        scenario = lambda fn: torch.autograd.grad(fn(randn(64, 32)).sum(), list(model.parameters()))  # noqa: E731
        sizes.append(saved_bytes(like_eager(scenario, model, options={"memory_budget": budget})[0]))
    assert sizes[0] / 2 >= sizes[1] > sizes[2] == 0
    with pytest.raises(ValueError, match="from 0 to 1"):
        lab.compile(model, options={"memory_budget": 2})


def test_the_backward_frees_what_was_saved_and_autograd_keeps_our_gradient():
    fast, w, x = lab.compile(lambda x, w: (x @ w).tanh().sum()), leaf(8, 8), randn(8, 8)
    loss, addresses, alive = fast(x, w), [], weakref.ref(x)
    w.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    del x
    loss.backward()
    gc.collect()
    assert alive() is None and addresses == [w.grad.data_ptr()]
    trained(fast)


def test_a_hook_on_a_view_that_is_written_sees_only_the_uses_before():
    def gradient(fn, is_hooked):
        x = torch.ones(2, 2, requires_grad=True)
        view = (x * 2).view(-1)
        if is_hooked:
            view.register_hook(lambda gradient: gradient * 10)
        return torch.autograd.grad(fn(view).sum(), x)[0].unique().item()

    fast = lab.compile(fn := lambda view: view * 3 + view.mul_(2))
    assert gradient(fast, is_hooked=False) == gradient(fn, is_hooked=False) == 10
    (graph,) = trained(fast)
    assert gradient(fast, is_hooked=True) == gradient(fn, is_hooked=True) == 64
    assert not graph.errors and ["has a hook" in note for note in graph.notes] == [True]


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_call_that_runs_eagerly_and_is_rolled_back_writes_once():
    def fn(x, count):
        count += 1
        return x[x > 0].squeeze().sin()

    fast, count = lab.compile(fn), torch.zeros(())
    fast(torch.ones(3, requires_grad=True), count).sum().backward()
    assert lab.report_of(fast).kernels and not lab.report_of(fast).errors
    with torch.autograd.detect_anomaly():
        fast(torch.zeros(3, requires_grad=True), count)
    assert count == 2 and "did not hold" in history_of(fast).notes[0]


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_detection_runs_eagerly_and_says_so():
    fast = lab.compile(lambda x: (x.sqrt() * 0).sum())
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward"):
        fast(torch.zeros(2, requires_grad=True)).backward()
    history = history_of(fast)
    assert (
        "anomaly"
        in " ".join(history.notes + [n for s in history.segments if s.compiled for n in s.compiled.notes]).lower()
    )


def test_a_fault_in_the_backward_costs_only_speed():
    fast, x = lab.compile(lambda x: x.sin().sum()), leaf(5)
    loss, executable = fast(x), trained(fast)[0].backward.executable
    executable.program.namespace[executable.plan.kernels[0].name] = lambda *arguments: 1 / 0
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        loss.backward()
    assert_same(x.grad, x.detach().cos())
    assert len(lab.report_of(fast).errors) == 1


def test_an_lstm_keeps_its_workspace():
    model = nn.LSTM(4, 6, batch_first=True)
    like_eager(lambda fn: torch.autograd.grad(fn(randn(2, 5, 4))[0].sin().sum(), list(model.parameters())), model)


def test_a_detached_output_shares_memory_but_no_history():
    def scenario(fn):
        y, detached = fn(x := leaf(4))
        return detached.requires_grad, detached.data_ptr() == y.data_ptr(), torch.autograd.grad((y * detached).sum(), x)

    like_eager(scenario, lambda x: (y := x * 0.5, y.detach()))


def test_every_kind_of_output_can_be_written_to_under_autograd():
    def fn(x, frozen):
        product = frozen @ frozen
        return x.sum(), (x @ x + 1).view(-1), frozen.sum(), product[0], (product @ frozen).t().contiguous()

    def scenario(fn):
        x, w = leaf(12, 12), leaf(())
        return torch.autograd.grad(sum(y.mul_(w).sum() for y in fn(x.bfloat16().float(), randn(12, 12) / 4)), (x, w))

    like_eager(scenario, fn)
    fast, w = lab.compile(fn), leaf(())
    assert all(y.mul_(w).requires_grad for y in fast(randn(12, 12), randn(12, 12)))
    assert lab.compile(lambda x: x.max())(leaf(40).bfloat16()).div_(2).requires_grad
