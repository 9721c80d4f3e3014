"""`torch.utils.checkpoint` inside compiled code is a region that the backward computes again."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.capture.support import graphs
from tests.operators.compare import gradients

aten = torch.ops.aten
again = partial(checkpoint, use_reentrant=False)


def held_after(fn, model, x):
    """The bytes that are saved for the backward, less the weights."""
    sizes = {}

    def note(saved):
        sizes[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        fn(model, x)
    return sum(size for at, size in sizes.items() if at not in {p.data_ptr() for p in model.parameters()})


def agree(fn, model, x, **options):
    def observe(each):
        torch.manual_seed(1)
        y = each(model, x)
        return y, gradients(y, [x, *model.parameters()]), torch.rand(2, device=x.device)

    fast = lab.compile(fn, **{"backend": "prims", "fullgraph": True, **options})
    torch.testing.assert_close(observe(fast), observe(fn), rtol=1e-4, atol=1e-4)  # Sums of many large gradients.
    assert not any(segment.compiled.notes for segment in graphs(fast))
    return fast


def layers(dropout=0.0):
    return nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True) for _ in range(2))


def each_layer(model, x, **settings):
    for layer in model:
        x = again(layer, x, **settings)
    return x


@pytest.mark.parametrize("backend", ["aot_eager", "prims"])
def test_it_holds_no_more_than_eager(backend):
    model, x = layers(), randn(4, 8, 16, requires_grad=True)
    fast = agree(each_layer, model, x, backend=backend)
    assert held_after(fast, model, x) == held_after(each_layer, model, x) == 2 * x.nbytes


def test_a_mask_is_drawn_again_and_not_kept(engine):
    def dropped(model, x):
        return again(lambda x: F.dropout(model(x).relu()).sin(), x)

    model, x = nn.Linear(32, 32).to(engine.device), randn(512, 32, device=engine.device, requires_grad=True)
    with torch.enable_grad():
        fast = agree(dropped, model, x, backend="lab")
        assert held_after(fast, model, x) <= x.nbytes + torch.get_rng_state().nbytes
    (graph,) = engine.graphs(fast)
    assert {kernel.phase for kernel in graph.kernels} == {"forward", "backward"}
    assert any(decision.rule == "checkpoint" for decision in graph.decisions)


def test_attention_with_dropout():
    agree(each_layer, layers(0.2), randn(4, 8, 16, requires_grad=True), dynamic=True)


def by_name(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op in {aten.addmm.default} else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("policy", [by_name, [aten.addmm.default]])
def test_a_selective_policy(policy):
    def chosen(model, x):
        return again(model, x, context_fn=partial(create_selective_checkpoint_contexts, policy))

    model, x = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)), randn(4, 8, requires_grad=True)
    fast = agree(chosen, model, x)
    assert held_after(fast, model, x) == 5 * x.nbytes  # The input and the first product, but not the GELU.


def test_nested_and_sequential():
    def nested(model, x):
        return again(lambda x: checkpoint_sequential(model, 2, x.sin(), use_reentrant=False).tanh(), x)

    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.GELU())
    fast = agree(nested, model, x := randn(4, 8, requires_grad=True))
    assert held_after(fast, model, x) == x.nbytes


@pytest.mark.parametrize("backend", ["eager", "prims"])
def test_its_result_may_be_overwritten(backend):
    fn = lambda model, x: again(lambda x: model(x).tanh(), x).add_(1)  # noqa: E731
    agree(fn, nn.Linear(8, 8), randn(4, 8, requires_grad=True), backend=backend)


def counted(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    return x.sin()


@pytest.mark.parametrize(
    ("fn", "cause", "remedy"),
    [
        (lambda model, x: again(model, x), "writes to a tensor", "running statistics"),
        (lambda model, x: again(counted, model, x), "side effects", "Move that out"),
        (lambda model, x: again(F.dropout, x, preserve_rng_state=False), "draws random", "preserve_rng_state"),
        (lambda model, x: checkpoint(torch.sin, x, use_reentrant=True), "reentrant", "use_reentrant=False"),
    ],
)
def test_what_eager_would_do_twice_is_left_to_it(fn, cause, remedy):
    seen = []
    for each in (fn, fast := lab.compile(fn, backend="prims")):
        torch.manual_seed(0)
        model, x = nn.BatchNorm1d(3), randn(4, 3, requires_grad=True)
        each(model, x).square().sum().backward()
        seen.append((x.grad, model.state_dict(), getattr(model, "calls", 0)))
    torch.testing.assert_close(*seen)
    (found,) = history_of(fast).breaks
    assert cause in found.reason and remedy in found.hint and found.line == fn.__code__.co_firstlineno


def test_a_model_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2, use_cache=False))
    model.train().gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})

    def loss(model, ids):
        return model(input_ids=ids, labels=ids).loss

    fast = agree(loss, model, ids := torch.randint(50, (4, 32)))
    assert held_after(fast, model, ids) <= held_after(loss, model, ids)
