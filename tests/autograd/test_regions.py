"""To autograd, the tensors that compiled code returns depend on each other and on the inputs as they do in eager."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.autograd import grad

import compiler_lab as lab
from tests.autograd.test_training import leaf, like_eager, trained
from tests.programs.cases import outcome


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], autouse=True)
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.device(request.param):
        yield request.param


def in_pieces(graphs):
    return any(decision.rule == "backward-in-pieces" for graph in graphs for decision in graph.decisions)


def repeated(scenario, times=5):
    """Often enough for a GPU to record and replay."""
    return lambda fn: [scenario(fn) for _ in range(times)]


def chain(x, w):
    hidden = (x @ w).tanh()
    side = (hidden * 2).exp()
    return hidden, side, (hidden @ w + side).square().sum()


def test_nobody_watches_so_one_backward_runs():
    def scenario(fn):
        x, w = leaf(3, 4), leaf(4, 4)
        hidden, side, loss = fn(x, w)
        named = grad(loss, w, retain_graph=True)
        (loss + hidden.sum() + side.sin().sum()).backward()
        return named, x.grad, w.grad

    graphs = like_eager(repeated(scenario), chain, tolerance=1e-4)  # Its gradients are sums that cancel.
    assert not in_pieces(graphs) and graphs[0].backward.calls == 10


@pytest.mark.parametrize("how", ["retain_grad", "hook", "dead tensor's hook", "node's hook", "grad", "edge", "inputs"])
def test_the_gradient_of_a_tensor_on_the_way(how):
    def scenario(fn):
        x, w, seen = leaf(3, 4), leaf(4, 4), []
        hidden, side, loss = fn(x, w)
        loss = loss + side.sum()
        if how == "grad":
            return grad(loss, [hidden, side, w])
        if how == "edge":
            edge = torch.autograd.graph.get_gradient_edge(hidden)
            del hidden
            return grad(loss, [edge])
        if how == "inputs":
            loss.backward(inputs=[hidden])
            return hidden.grad, w.grad is None
        if how == "retain_grad":
            hidden.retain_grad()
        elif how == "node's hook":
            hidden.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0].clone()))
        else:
            hidden.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient.clamp(-1, 1))
        if how == "dead tensor's hook":
            del hidden
        loss.backward()
        return x.grad, w.grad, seen, how == "retain_grad" and hidden.grad

    assert in_pieces(like_eager(repeated(scenario), chain, tolerance=1e-4))


def test_views_on_the_way():
    def fn(x, w):
        rows = x[1:]
        product = rows @ w
        flat = product.view(-1)
        part = flat[2:]
        return rows, product, flat, part, part.sin().sum() + flat.square().sum() + (product * rows).sum()

    for watched in ([0], [1], [2], [3], [0, 1, 2, 3]):

        def scenario(fn, watched=watched):
            x, w = leaf(4, 3), leaf(3, 3)
            *tensors, loss = fn(x, w)
            for n in watched:
                tensors[n].retain_grad()
            (loss + tensors[3].sum()).backward()
            return [tensors[n].grad for n in watched], x.grad, w.grad

        like_eager(scenario, fn)


def test_an_input_that_is_written_and_then_used():
    def scenario(fn):
        w = leaf(6)
        x = w * 2
        return grad(fn(x) + x.sum(), [x, w])

    like_eager(scenario, lambda x: x.mul_(3).sin().sum())


def test_grad_cam():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(True), nn.Conv2d(4, 4, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(64, 5)
    )
    kept = {}

    def keep(module, inputs, output):
        kept["maps"] = output
        output.register_hook(lambda gradient: kept.update(slopes=gradient))

    def scenario(fn):
        fn(randn(2, 3, 8, 8))[:, 1].sum().backward()
        return (kept["slopes"].mean((2, 3), keepdim=True) * kept["maps"]).sum(1).relu()

    model[3].register_forward_hook(keep)
    like_eager(repeated(scenario), model)


def test_a_hook_added_inside_on_a_tensor_that_is_used_before_and_after():
    def fn(x):
        hidden = x.sin()
        before = hidden.exp()
        hidden.register_hook(lambda gradient: gradient * 10)
        return (before + hidden.square()).sum()

    like_eager(lambda fn: grad(fn(x := leaf(4)), x), fn)


@pytest.mark.parametrize("finish", [torch.flatten, torch.t, torch.neg])
def test_a_write_to_a_result_drops_its_hook_only_if_it_is_a_view(finish):
    def scenario(fn):
        result = fn(x := leaf(3, 4))
        result.register_hook(lambda gradient: gradient * 10)
        return result._is_view(), grad(result.mul_(3).sum(), x)

    like_eager(repeated(scenario), lambda x: finish(x.sin()))


def test_grad_norm():
    def fn(x, shared, heads):
        trunk = (x @ shared).tanh()
        return [(trunk @ head).square().mean() for head in heads]

    def scenario(fn):
        shared, heads, weights = leaf(4, 4), [leaf(4, 2) for _ in range(3)], leaf(3)
        losses = fn(randn(5, 4), shared, heads)
        pairs = zip(weights, losses, strict=True)
        norms = torch.stack([grad(weight * loss, shared, create_graph=True)[0].norm() for weight, loss in pairs])
        balance = grad((norms - norms.mean().detach()).abs().sum(), weights)
        sum(losses).backward()
        return balance, shared.grad, [head.grad for head in heads]

    like_eager(scenario, fn)


@pytest.mark.parametrize("activation", [torch.tanh, F.softplus])  # One saves its result, and one its operand.
@pytest.mark.parametrize("of_the_input", [False, True])
def test_a_gradient_penalty(activation, of_the_input):
    def fn(x, a, b):
        hidden = activation(x @ a)
        return hidden, (hidden.sin() @ b).square().sum()

    def scenario(fn):
        x, a, b = leaf(3, 4), leaf(4, 4), leaf(4, 1)
        hidden, score = fn(x, a, b)
        (slope,) = grad(score, x if of_the_input else hidden, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        curvature = grad(penalty, hidden, retain_graph=True)
        hidden.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        (score + penalty).backward()
        return curvature, x.grad, a.grad, b.grad

    fast = lab.compile(fn)
    seen = [(torch.manual_seed(0), scenario(contender))[1] for contender in (fast, fn)]
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    trained(fast)


def test_independent_outputs_free_their_own_memory():
    fast, w = lab.compile(lambda x, y, w: ((x @ w).tanh().sum(), (y @ w).sin().sum())), leaf(4, 4)
    for dropped in (True, False):
        x, y = randn(3, 4), randn(3, 4)
        first, second = fast(x, y, w)
        alive = [weakref.ref(x), weakref.ref(y)]
        del x, y
        gc.disable()
        try:
            if dropped:
                del first
            else:
                first.backward()
            assert [reference() is not None for reference in alive] == [False, True]
            (slope,) = grad(second, w, create_graph=True)
            torch.testing.assert_close(slope, alive[1]().t() @ (alive[1]() @ w).cos())
            del slope
            second.backward()
            assert alive[1]() is None
        finally:
            gc.enable()
    trained(fast)


def test_a_shared_trunk_is_freed_by_the_first_backward():
    def scenario(fn):
        first, second = fn(leaf(4))
        first.backward()
        return outcome(second.backward) == "RuntimeError"

    like_eager(scenario, lambda x: ((trunk := x.sin()).sum(), (trunk + 1).sum()))


def test_a_trunk_that_holds_nothing_serves_twice_though_a_head_checks_indices():
    def scenario(fn):
        x = leaf(4)
        for result in fn(x):
            result.sum().backward()
        return x.grad

    like_eager(scenario, lambda x: (trunk := x.roll(3), trunk.index_fill(0, trunk.argmax()[None], 1)))


def test_a_trunk_that_holds_nothing_serves_twice_though_it_is_empty():
    def scenario(fn):
        x = leaf(3, 1)
        for result in fn(x):
            result.sum().backward()
        return x.grad

    like_eager(repeated(scenario), lambda x: (trunk := x.diff(), trunk.maximum(trunk)))


@pytest.mark.parametrize("is_an_input", [False, True])
def test_a_view_of_a_tensor_that_overlaps_itself(is_an_input):
    def fn(x):
        wide = x if is_an_input else x.sin().expand(4, 3)
        return wide, wide[::3], x.cos()

    def scenario(fn):
        wide, part, _ = fn(torch.ones(3).expand(4, 3).requires_grad_() if is_an_input else leaf(3))
        return grad(part.sum(), wide)

    torch.testing.assert_close(scenario(fast := lab.compile(fn)), scenario(fn))
    report = lab.report_of(fast)
    assert not report.errors and any("share memory" in note for note in report.notes)


class Negated(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, x: -x)


@pytest.mark.parametrize(
    "fn", [lambda x: torch.nn.functional.pad(x[None], (1, 1), "circular"), lambda x: Negated.apply(x)]
)
def test_a_second_backward_fails_where_eagers_does(fn):
    def scenario(fn):
        total = fn(leaf(4)).sum()
        return [outcome(total.backward) == "RuntimeError" for _ in range(2)]

    like_eager(scenario, fn)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("separately", [False, True], ids=["ctx", "setup_context"])
def test_a_second_derivative_sees_the_settings_that_the_forward_saw(dynamic, separately):
    settings = {}

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, power):
            y = (x * settings["gain"] + torch.rand_like(x)).exp()
            context.save_for_backward(y, x, x.detach(), None)
            context.notes, context.finish = {"gain": settings["gain"], "shape": x.shape, "half": x / 2}, torch.sin
            return y, x

        @staticmethod
        def backward(context, gradient, direct):
            (y, x, fixed, _), notes = context.saved_tensors, context.notes
            slope = y * notes["gain"] + x * fixed + context.finish(notes["half"])
            return (gradient * slope + direct).view(notes["shape"]), None

    class Separate(torch.autograd.Function):
        forward = staticmethod(lambda x, power: (x**power * settings["gain"], x + 1))
        backward = staticmethod(lambda context, a, b: (a * context.saved_tensors[0] + b, None))

        @staticmethod
        def setup_context(context, inputs, output):
            context.save_for_backward(output[0])

    def scenario(fn):
        settings["gain"], x = 0.5, leaf(3, 5)
        total = fn(x)
        settings["gain"] = 2.0
        (first,) = grad(total, x, create_graph=True)
        return first, grad(first.square().sum(), x)

    function = Separate if separately else Scaled
    like_eager(scenario, lambda x: torch.mul(*function.apply(x.sin(), 2)).tanh().sum(), dynamic=dynamic)


@pytest.mark.parametrize("fn", [lambda x: (x * 2).exp(), lambda x: (x * 2).tanh_(), lambda x: x.sin().softmax(0)])
def test_a_second_derivative_passes_through_an_output_that_was_saved(fn):
    def scenario(fn):
        x, seen = leaf(3), []
        y = fn(x)
        y.register_hook(lambda gradient: seen.append(gradient.detach()) or gradient * 2)
        (first,) = grad(y, x, torch.arange(3.0), create_graph=True)
        return seen, grad(first.square().sum(), (x, y))

    like_eager(scenario, fn)


def test_a_second_derivative_passes_from_an_older_view_through_its_base():
    def fn(x):
        base = x.sin()
        view = base.view(-1)
        view.mul_(3)
        return base, view.square()

    def scenario(fn):
        base, squares = fn(x := leaf(2, 2))
        base.register_hook(lambda gradient: gradient * 2)
        (first,) = grad(base.sum() + squares.sum(), x, create_graph=True)
        return first, grad(first.square().sum(), x)

    like_eager(scenario, fn)


@pytest.mark.parametrize("fn", [lambda a, b: (a[:0] + b, b * 2), lambda a, b: (a[1:1].mT, b * 2)])
def test_a_second_derivative_through_an_empty_tensor(fn):
    def scenario(fn):
        leaves = leaf(4, 3), leaf(3)
        empty, other = fn(*leaves)
        first = grad(empty.square().sum() + other.square().sum(), leaves, create_graph=True)
        return empty.stride(), grad(sum(x.square().sum() for x in first), leaves)

    like_eager(scenario, fn)


def test_a_second_derivative_ignores_a_write_to_what_no_gradient_depends_on():
    def scenario(fn):
        x, at = leaf(3), torch.tensor([0, 2])
        total, _ = fn(x, at)
        at.fill_(1)
        return grad(grad(total, x, create_graph=True)[0].sum(), x)

    like_eager(scenario, lambda x, at: (x.sin().sum(), x.detach()[at]))


def test_a_gradient_that_ignores_the_one_above_it():
    class Auxiliary(torch.autograd.Function):
        @staticmethod
        def forward(context, x, loss):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return gradient, torch.ones((), device=gradient.device)

    def scenario(fn):
        seen = []
        for chosen in (0, 1):
            x, w = leaf(3), leaf(3)
            fn(x, w)[chosen].backward()
            seen += [x.grad, w.grad]
        return seen

    like_eager(scenario, lambda x, w: (Auxiliary.apply(x, w.sin().sum()).sum(), (w * w).sum()))


def random_graph(rng):
    steps = []
    for known in range(4, 4 + rng.randint(3, 9)):
        kind = rng.choice(["{} * {}", "({} + {}).tanh()", "{} @ {}", "{}.t()", "{}.sin()", "{}.detach() * {}"])
        steps.append(f"    v{known} = " + kind.format(*(f"v{rng.randrange(max(known - 5, 0), known)}" for _ in "ab")))
    returned = rng.sample(range(4, known + 1), rng.randint(2, min(4, known - 3)))
    lines = ["def fn(v0, v1, v2, v3):", *steps, f"    return {', '.join(f'v{n}' for n in returned)}"]
    exec("\n".join(lines), scope := {})
    return scope["fn"], "\n".join(lines)


def random_use(fn, seed):
    """Some backwards from some outputs. What is seen includes every call of a hook, and every refusal."""
    rng, seen = random.Random(seed), {}
    torch.manual_seed(seed)
    leaves = [randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    outputs = fn(leaves[0], leaves[1], leaves[2].sin(), leaves[3].exp())
    for n, tensor in enumerate([*outputs, *leaves]):
        if rng.random() < 0.3:
            tensor.register_hook(lambda g, n=n: seen.setdefault(n, []).append(g is not None and g.clone()) or g)
    for turn in range(2):
        loss = sum(y.sin().sum() for y in rng.sample(outputs, rng.randint(1, 2)))
        named = rng.sample([*outputs, *leaves], 2)
        try:
            if rng.random() < 0.5:
                loss.backward(retain_graph=rng.random() < 0.5)
                seen[f"turn {turn}"] = [x.grad is not None and x.grad.clone() for x in leaves]
            else:
                found = grad(loss, named, retain_graph=rng.random() < 0.5, allow_unused=True)
                seen[f"turn {turn}"] = [x is not None and x for x in found]
        except RuntimeError as error:
            assert "second time" in str(error)
            return {"refused at": turn}
    return seen


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 400, 40))])
def test_random_graphs_and_uses(first):
    for seed in range(first, first + 40):
        fn, source = random_graph(random.Random(seed))
        fast = lab.compile(fn, backend="lab" if seed % 8 == 0 else "prims" if seed % 2 else "aot_eager")
        for use in range(seed * 6, seed * 6 + 6):
            ours, theirs = random_use(fast, use), random_use(fn, use)
            torch.testing.assert_close(ours, theirs, msg=lambda text: f"{text}\nUse {use} of\n{source}")  # noqa: B023
        report = lab.report_of(fast)
        assert len(report.graphs) == 1 and not report.errors and not report.notes
