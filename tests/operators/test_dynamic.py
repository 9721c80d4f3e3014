"""One compile serves every size, through the whole back end."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.operators.compare import assert_agrees, assert_matches, with_gradients
from tests.operators.float64 import in_float64

transformers = pytest.importorskip("transformers")


def compiles(fast):
    report = lab.report_of(fast)
    assert (report.errors, report.breaks, report.fallbacks) == ([], [], [])
    assert report.kernels and all(kernel.runs for kernel in report.kernels)
    return len(report.graphs)


def assigned(x):
    y = x.clone()
    y[:, 1:, 0] = x[:, :-1, 1] * 2
    return y


PROGRAMS = {
    "loss": lambda x: F.cross_entropy(x.flatten(0, 1), x.flatten(0, 1).argmin(1), label_smoothing=0.1),
    "group norm": lambda x: F.group_norm(x.transpose(1, 2), 2).sin(),
    "padding": lambda x: F.pad(F.pad(x, (0, 0, 2, 1)).mT, (1, 2), "reflect").cos(),
    "subscripts": lambda x: x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)] * 2,
    "assignment": assigned,
    "positions": lambda x: x * torch.arange(x.shape[1], dtype=x.dtype)[:, None].sin(),
    "resizing": lambda x: F.interpolate(F.interpolate(x[:, None], scale_factor=2), x.shape[1:], mode="bilinear"),
    "pooling": lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x[:, None], 2), (2, 3)),
    "statistics": lambda x: (x.cumsum(1) - x.mean(1, keepdim=True)) / x.std(2, keepdim=True),
    "statistics over time": lambda x: x.std(1) + x.var((0, 1), correction=0) + x.var(),
    "two spellings of one size": lambda x: x[:, 1:][:, ::2] * x[:, 1:].chunk(2, 1)[1],
    "shapes that Python compares": lambda x: x * 2 if (x + 1).shape == tuple(x.sin().shape) else x,
    "pooling over time": lambda x: F.max_pool1d(x.mT, 3, 2, 1) * 2,
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1] + 3, 0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_forward_and_backward_compile_once(name):
    fn = PROGRAMS[name]
    fast = lab.compile(fn)
    torch.manual_seed(0)
    for batch, length in ((3, 11), (5, 23), (4, 39), (7, 9)):  # All odd, since pooling in torch 2.11 guards that.
        x = randn(batch, length, 8, requires_grad=True)
        lab.mark_dynamic(x, [0, 1])
        assert_agrees(with_gradients([x], x), fast, fn)
    assert compiles(fast) == 1


@pytest.mark.parametrize(("dynamic", "expected"), [(True, 1), (None, 2)])
@torch.no_grad()
def test_bert_over_fifty_lengths(dynamic, expected):
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    model = transformers.BertModel(config).eval()
    fast = lab.compile(model, dynamic=dynamic)
    for length in torch.linspace(8, 512, 50).round().int().tolist():
        ids = torch.randint(1000, (2, length))
        mask = (torch.arange(length) < torch.tensor([[length], [length // 2]])).long()
        assert_matches(fast(ids, mask), model(ids, mask), partial(in_float64, model, ids, mask))
    assert compiles(fast) == expected


@pytest.mark.slow
@pytest.mark.parametrize("cache", [None, "static"])
def test_pretrained_gpt2_says_what_eager_says(cache):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("openai-community/gpt2 cannot be downloaded")
    fast, counts = lab.compile(model), []
    options = {"max_new_tokens": 50, "do_sample": False, "cache_implementation": cache}
    for prompt in ("A compiler is a program that", "The old lighthouse keeper looked out at the sea and said,"):
        inputs = tokenizer(prompt, return_tensors="pt")
        assert torch.equal(fast.generate(**inputs, **options), model.generate(**inputs, **options))
        counts.append(compiles(fast))
    # The second prompt needs a longer static cache, whose length then becomes symbolic.
    assert counts == ([2, 4] if cache else [2, 2])
    ours, eagers = (transformers.pipeline("text-generation", model=x, tokenizer=tokenizer) for x in (fast, model))
    calls = sum(segment.calls for segment in history_of(fast).segments)
    assert ours(prompt, **options) == eagers(prompt, **options)
    assert sum(segment.calls for segment in history_of(fast).segments) == calls + 50


@pytest.mark.parametrize("batches", [((2, 3), (2, 3)), ((3,), ()), ((), (3,)), ((2, 1), (3,))])
def test_a_batch_of_products_takes_any_size(batches):
    fast = lab.compile(lambda a, b: (a @ b).sin(), dynamic=True)
    for size in (13, 14, 25):
        leaves = [torch.randn(*batch, size, size, requires_grad=True) for batch in batches]
        assert_agrees(with_gradients(leaves, *leaves), fast, fast.__wrapped__)
    assert compiles(fast) == 1


@pytest.mark.parametrize("name", ["mse_loss", "smooth_l1_loss", "huber_loss"])
def test_a_loss_trains_at_any_batch_size(name):
    def fn(x, y):
        return getattr(torch.nn.functional, name)(x + 0 * torch.randn_like(x), y)

    fast = lab.compile(fn, dynamic=True)
    for rows in (13, 14, 25):
        leaves = [torch.randn(rows, 6, requires_grad=True) for _ in range(2)]
        assert_agrees(with_gradients(leaves, *leaves), fast, fn)
    assert compiles(fast) == 1


def test_batch_norm_trains_at_any_batch_size():
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.LayerNorm(8))
    fast = lab.compile(model, dynamic=True)
    for rows in (13, 14, 25):
        assert_agrees(with_gradients([model[0].weight], torch.randn(rows, 6)), fast, model)
    report = lab.report_of(fast)
    assert len(report.graphs) == 1 and report.kernels and not report.errors


def test_a_model_loaded_with_a_device_map_generates_compiled(tmp_path):
    config = transformers.GPTNeoXConfig(
        hidden_size=32, intermediate_size=64, num_attention_heads=2, num_hidden_layers=2, vocab_size=100
    )
    transformers.GPTNeoXForCausalLM(config).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", dtype=torch.bfloat16)
    fast, ids = lab.compile(model), torch.randint(3, 100, (1, 7), device=model.device)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    got = fast.generate(ids, **options)
    want = model(got.sequences[:, :-1]).logits[0, -6:]  # Rounding may choose other tokens, so eager is given ours.
    torch.testing.assert_close(torch.cat(got.logits), want.float(), rtol=0.02, atol=0.02)
    assert compiles(fast) == 2 and sum(segment.calls for segment in history_of(fast).segments) == 6
