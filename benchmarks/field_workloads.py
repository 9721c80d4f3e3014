"""What people compile today, beyond `workloads.py`: products with their neighbours, attention of every
kind, recurrences, scientific code, float32 as it comes, and newer models.

`WORKLOADS[name](device)` returns a `Workload`. Sizes are for a GPU, and shrink on a CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import (
    Builder,
    Model,
    Workload,
    dtype_on,
    first_output,
    hf_model,
    images,
    randn,
    timm_model,
    tokens,
)

WORKLOADS: dict[str, Builder] = {}


def group(name: str) -> Callable[[Builder], Builder]:
    def add(build: Builder) -> Builder:
        WORKLOADS[f"{name}/{build.__name__}"] = build
        return build

    return add


product, attention, science = group("product"), group("attention"), group("science")


def size(device: str, on_gpu: int, on_cpu: int) -> int:
    return on_gpu if device == "cuda" else on_cpu


def weight(device: str, *shape: int) -> Tensor:
    return randn(device, *shape) * shape[-1] ** -0.5


def training(fn: Callable[..., Tensor], leaves: list[Tensor], *others: Tensor) -> Workload:
    """`fn`'s result gets a fixed random gradient, so that no part of the backward simplifies away."""
    with torch.no_grad():
        direction = torch.randn_like(fn(*leaves, *others))
    leaves = [leaf.requires_grad_() for leaf in leaves]
    return Workload(lambda *args: (fn(*args) * direction).float().sum(), (*leaves, *others), leaves)


@product
def swiglu_mlp(device: str) -> Workload:
    def fn(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    x = randn(device, size(device, 16384, 64), 768)
    return Workload(fn, (x, weight(device, 2048, 768), weight(device, 2048, 768), weight(device, 768, 2048)))


@product
def lora_train(device: str) -> Workload:
    def fn(x: Tensor, a: Tensor, b: Tensor, frozen: Tensor) -> Tensor:
        return F.linear(x, frozen) + F.linear(F.linear(x, a), b) * 2.0

    leaves = [randn(device, size(device, 16384, 64), 1024), weight(device, 16, 1024), weight(device, 1024, 16)]
    return training(fn, leaves, weight(device, 1024, 1024))


@product
def linear_loss_train(device: str) -> Workload:
    rows, words = size(device, 8192, 32), size(device, 128256, 5000)
    leaves = [randn(device, rows, 1024).requires_grad_(), weight(device, words, 1024).requires_grad_()]
    labels = torch.randint(words, (rows,), device=device)
    return Workload(lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y), (*leaves, labels), leaves)


@product
def nearest_centre(device: str) -> Workload:
    def fn(x: Tensor, centres: Tensor) -> Tensor:
        return (centres.float().square().sum(1) - 2 * (x @ centres.T).float()).amin(1)

    return Workload(fn, (randn(device, size(device, 262144, 512), 64), randn(device, 2048, 64)))


@product
def int8_weights(device: str) -> Workload:
    def fn(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
        return F.linear(x, w.to(x.dtype)) * scales

    n = size(device, 14336, 256)
    w = torch.randint(-127, 128, (n, 8192), device=device, dtype=torch.int8)
    return Workload(fn, (randn(device, 8, 8192), w, randn(device, n) * 1e-4))


@product
def narrow_mlp(device: str) -> Workload:
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(64, 16)).to(device, dtype_on(device))
    return Workload(lambda x: model(x), (randn(device, size(device, 1 << 21, 1024), 64),))


@product
def low_rank_chain(device: str) -> Workload:
    def fn(x: Tensor, down: Tensor, up: Tensor, gain: Tensor) -> Tensor:
        return x + F.linear(F.gelu(F.linear(F.rms_norm(x, (2048,), gain), down)), up)

    x = randn(device, size(device, 32768, 64), 2048)
    return Workload(fn, (x, weight(device, 64, 2048), weight(device, 2048, 64), randn(device, 2048)))


def heads(device: str, batch: int, count: int, length: int, width: int) -> list[Tensor]:
    return [randn(device, size(device, batch, 1), count, size(device, length, 256), width) for _ in range(3)]


def capped_causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = (q @ k.mT * q.shape[-1] ** -0.5 / 30).tanh() * 30
    position = torch.arange(q.shape[-2], device=q.device)
    scores = scores.masked_fill(position[:, None] < position, float("-inf"))
    return scores.float().softmax(-1).to(q.dtype) @ v


@attention
def softcap(device: str) -> Workload:
    return Workload(capped_causal, tuple(heads(device, 4, 16, 2048, 128)))


@attention
def softcap_train(device: str) -> Workload:
    return training(capped_causal, heads(device, 4, 8, 2048, 64))


@attention
def sliding_window_train(device: str) -> Workload:
    def fn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        position = torch.arange(q.shape[-2], device=q.device)
        distance = position[:, None] - position
        return F.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < 256))

    return training(fn, heads(device, 2, 16, 4096, 64))


@attention
def packed_documents(device: str) -> Workload:
    def fn(q: Tensor, k: Tensor, v: Tensor, document: Tensor) -> Tensor:
        position = torch.arange(q.shape[-2], device=q.device)
        seen = (position[:, None] >= position) & (document[:, None] == document)
        return F.scaled_dot_product_attention(q, k, v, seen)

    qkv = heads(device, 1, 16, 8192, 64)
    return Workload(fn, (*qkv, (torch.rand(qkv[0].shape[-2], device=device) < 1 / 500).cumsum(0)))


@attention
def flex_alibi(device: str) -> Workload:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    qkv = heads(device, 2, 16, 4096, 64)
    length, slopes = qkv[0].shape[-2], torch.logspace(-1, -8, 16, base=2, device=device)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device=device)

    def fn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + slopes[h] * (j - i), mask)

    return Workload(fn, tuple(qkv))


@science
def selective_scan(device: str) -> Workload:
    def fn(x: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        state, outputs = x.new_zeros(x.shape[0], *a.shape), []
        for t in range(x.shape[1]):
            dt = step[:, t, :, None]
            state = (dt * a).exp() * state + dt * b[:, t, None] * x[:, t, :, None]
            outputs.append((state * c[:, t, None]).sum(-1))
        return torch.stack(outputs, 1)

    batch, length, width = size(device, 16, 2), size(device, 128, 32), size(device, 1536, 64)
    x, step = (torch.rand(batch, length, width, device=device) for _ in range(2))
    b, c = (torch.randn(batch, length, 16, device=device) for _ in range(2))
    return Workload(fn, (x, step, -torch.rand(width, 16, device=device), b, c))


@science
def heat_steps(device: str) -> Workload:
    def fn(u: Tensor) -> Tensor:
        for _ in range(8):
            u = u + 0.2 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
        return u

    return Workload(fn, (torch.rand(2 * [size(device, 4096, 128)], device=device),))


@science
def n_body(device: str) -> Workload:
    def fn(position: Tensor, mass: Tensor) -> Tensor:
        apart = position[None] - position[:, None]
        return (apart * (mass * (apart.square().sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)

    n = size(device, 8192, 256)
    return Workload(fn, (torch.randn(n, 3, device=device), torch.rand(n, device=device)))


@science
def message_passing_train(device: str) -> Workload:
    def fn(x: Tensor, gate: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, target, (x[source] - x[target]).relu() * gate[:, None].sigmoid())

    nodes = size(device, 100_000, 500)
    ends = [torch.randint(nodes, (16 * nodes,), device=device) for _ in range(2)]
    return training(fn, [torch.randn(nodes, 64, device=device), torch.randn(16 * nodes, device=device)], *ends)


def small_net(device: str, inputs: int, outputs: int) -> nn.Module:
    torch.manual_seed(0)
    hidden = [layer for _ in range(3) for layer in (nn.Tanh(), nn.Linear(64, 64))]
    return nn.Sequential(nn.Linear(inputs, 64), *hidden, nn.Tanh(), nn.Linear(64, outputs)).to(device)


@science
def physics_loss_train(device: str) -> Workload:
    model = small_net(device, 2, 1)

    def fn(points: Tensor) -> Tensor:
        points = points.detach().requires_grad_()
        u = model(points)
        (first,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        return (first[:, 1] + u[:, 0] * first[:, 0] - 0.01 * second[:, 0]).square().mean()

    return Workload(fn, (torch.rand(size(device, 16384, 256), 2, device=device),), list(model.parameters()))


@science
def per_sample_gradients(device: str) -> Workload:
    model = small_net(device, 32, 10)
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])

    def fn(x: Tensor, y: Tensor) -> Tensor:
        gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        return sum(g.flatten(1).square().sum(1) for g in gradients.values()).sqrt()  # type: ignore[union-attr]

    n = size(device, 8192, 64)
    return Workload(fn, (torch.randn(n, 32, device=device), torch.randint(10, (n,), device=device)))


@science
def complex_rotation(device: str) -> Workload:
    def fn(q: Tensor, turns: Tensor) -> Tensor:
        pairs = torch.view_as_complex(q.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(-2).to(q.dtype)

    angles = torch.rand(1024, 64, device=device) * 6
    q = randn(device, size(device, 16, 1), 1024, size(device, 32, 2), 128)
    return Workload(fn, (q, torch.polar(torch.ones_like(angles), angles)))


def add(name: str, batch: int, model: Model) -> None:
    """A name that ends in `_train` is a training step. `float32/` has no autocast, and PyTorch's default TF32."""
    train, float32 = name.endswith("_train"), name.startswith("float32/")
    WORKLOADS[name] = partial(model.workload, batch, 2, train=train, float32=float32)


NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
SMALL = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32000}
EXPERTS = {**SMALL, "num_hidden_layers": 2, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}

add("float32/bert", 32, Model(hf_model("BertModel"), tokens, first_output))
add("float32/gpt2_train", 16, Model(hf_model("GPT2LMHeadModel", n_layer=6, **NO_DROPOUT), tokens, first_output))
add("float32/vit_train", 64, Model(timm_model("vit_small_patch16_224"), images))
add("model/swin", 64, Model(timm_model("swin_tiny_patch4_window7_224"), images))
add("model/mobilenet_train", 64, Model(timm_model("mobilenetv2_100"), images))
add("model/experts", 16, Model(hf_model("Qwen3MoeForCausalLM", **EXPERTS), tokens, first_output))
add("model/t5_train", 32, Model(hf_model("T5EncoderModel", dropout_rate=0.0), tokens, first_output))
