"""Tensor subclasses that have `__tensor_flatten__` enter a graph as their parts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils._pytree import tree_map_only

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.capture.support import graphs, reasons


class Scaled(torch.Tensor):
    """It stands for `inner * scale`. What is computed from one is one too."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)
        made.inner, made.scale = inner, scale
        return made

    def __tensor_flatten__(self):
        return ["inner"], {"scale": self.scale}

    @classmethod
    def __tensor_unflatten__(cls, parts, context, shape, strides):
        return cls(parts["inner"], context["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op._schema.is_mutable:
            args[0].inner.copy_(op(*tree_map_only(cls, cls.plain, args), **kwargs or {}) / args[0].scale)
            return args[0]
        result = op(*tree_map_only(cls, cls.plain, args), **kwargs or {})
        return tree_map_only(torch.Tensor, lambda x: cls(x / 4, 4), result)

    def plain(self):
        return self.inner * self.scale


class Trained(Scaled):
    def __coerce_same_metadata_as_tangent__(self, context, expected_type=None):
        return Trained(self.plain() / context["scale"], context["scale"])


def layer(x, weight):
    return F.linear(x, weight).tanh()


def compiled(fn, **options):
    return lab.compile(fn, **{"backend": "prims", "fullgraph": True, **options})


def test_it_enters_and_leaves_as_its_parts():
    fast, x = compiled(layer, backend="lab"), randn(5, 3)
    for weight in (Scaled(randn(4, 3), 2), Scaled(randn(4, 3), 2), Scaled(randn(4, 3), 3)):
        y = fast(x, weight)
        assert type(y) is Scaled
        torch.testing.assert_close(y.plain(), layer(x, weight.plain()))
    assert [segment.calls for segment in graphs(fast)] == [2, 1]
    assert all(segment.compiled.kernels and not segment.compiled.notes for segment in graphs(fast))


def test_its_class_and_attributes_are_seen():
    def looked_at(x):
        y = x.sin()
        return y.plain() + x.inner, isinstance(y, Scaled), y.scale, hasattr(y, "other")

    fast, x = compiled(looked_at), Scaled(randn(3), 2)
    torch.testing.assert_close(fast(x), looked_at(x))
    assert len(graphs(fast)) == 1


def test_sizes_beside_it_may_vary():
    weight = Scaled(randn(4, 3), 2)
    fast = compiled(lambda x: layer(x, weight).plain(), dynamic=True)
    for x in (randn(5, 3), randn(7, 3)):
        torch.testing.assert_close(fast(x), layer(x, weight.plain()))
    assert len(graphs(fast)) == 1


@pytest.mark.parametrize("backend", ["eager", "prims"])
def test_gradients_pass_if_the_class_can_convert_them(backend):
    x, weight = Trained(randn(5, 3), 2), Trained(randn(4, 3), 3).requires_grad_()
    fast, tangent = compiled(layer, backend=backend), Trained(randn(5, 4), 5)
    ours, eagers = (torch.autograd.grad(fn(x, weight), weight, tangent)[0] for fn in (fast, layer))
    assert (type(ours), ours.scale) == (Trained, eagers.scale)
    torch.testing.assert_close(ours.plain(), eagers.plain())
    assert [segment.compiled.notes for segment in graphs(fast)] == [[]]


def test_otherwise_the_break_says_so():
    fast = compiled(layer, fullgraph=False)
    fast(randn(5, 3), Scaled(randn(4, 3), 2).requires_grad_())
    found = history_of(fast).breaks[0]
    assert "needs a gradient" in found.reason and "requires_grad_(False)" in found.hint


def test_a_write_to_one_is_left_to_eager():
    fast, x = compiled(lambda x: x.add_(1).plain(), fullgraph=False), Scaled(torch.ones(3), 2)
    assert fast(x).tolist() == x.plain().tolist() == [3, 3, 3]
    assert reasons(fast) == ["This writes to a Scaled that was made before the graph."]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme",
    ["Int8WeightOnly", "Int8DynamicActivationInt8Weight", "Float8WeightOnly", "Float8DynamicActivationFloat8Weight"],
)
def test_a_model_that_torchao_has_quantised(scheme, monkeypatch):
    quantization = pytest.importorskip("torchao.quantization")
    monkeypatch.setattr(quantization.quant_api, "_check_hardware_support", lambda *_: None)  # It asks for a GPU.
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).requires_grad_(False)
    quantization.quantize_(model, getattr(quantization, f"{scheme}Config")())
    fast, x = lab.compile(model, fullgraph=True), randn(20, 32, requires_grad="WeightOnly" in scheme)
    results = [fn(x) for fn in (fast, model)]
    torch.testing.assert_close(*results)
    if x.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))
    (segment,) = graphs(fast)
    assert segment.compiled.kernels and not segment.compiled.notes


def test_a_part_that_is_replaced_is_seen():
    def replaced(x):
        x.inner = x.inner + 1
        return (x * 1).plain()

    assert compiled(replaced, fullgraph=False)(Scaled(torch.ones(2), 2)).tolist() == [4, 4]


def test_a_write_to_a_view_of_one_is_counted():
    two_tensor = pytest.importorskip("torch.testing._internal.two_tensor")
    x = two_tensor.TwoTensor(torch.ones(2, 2), torch.ones(2, 2))
    compiled(lambda x: x[0].mul_(2), fullgraph=False)(x)
    assert x._version == 1 and x.b.tolist() == [[2, 2], [1, 1]]


def test_a_jagged_tensor_is_a_break_for_being_nested():
    fast = compiled(lambda x: x.sin(), fullgraph=False)
    fast(torch.nested.nested_tensor([randn(2, 4), randn(3, 4)], layout=torch.jagged))
    assert reasons(fast) == ["Tensor.sin is given a tensor that is nested."]


def test_one_may_be_made_inside_the_graph():
    fast, x = compiled(lambda x: Scaled(x + 1, scale=3).sin()), randn(3)
    torch.testing.assert_close(fast(x).plain(), (3 * x + 3).sin())


def test_gradients_pass_between_results_that_depend_on_each_other():
    def fn(x):
        hidden = x.sin()
        return hidden, hidden.exp(), hidden * 2

    x, tangents = Trained(randn(3), 2).requires_grad_(), [Trained(randn(3), 4), randn(3), Trained(randn(3), 5)]
    fast = compiled(fn)
    ours, eagers = (torch.autograd.grad(each(x), x, tangents)[0] for each in (fast, fn))
    torch.testing.assert_close(ours.plain(), eagers.plain())
    assert [(segment.compiled.notes, segment.compiled.errors) for segment in graphs(fast)] == [([], [])]
