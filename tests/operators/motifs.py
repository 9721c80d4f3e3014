"""Openings for the fuzzer's programs, at least one for each rule. Chance alone would never make what a rule needs.

A line picks one of each `<this|that>`, some of which just miss the rule. Shapes are written in the sizes `p`, `q`
and `r`, each drawn from its own choices. Random lines follow.
"""

import re
from dataclasses import dataclass

from tests.support.products import WITHOUT_A_RIVAL

NARROW, WIDE = ("bf16", "f16"), ("f32", "f32", "f64")


@dataclass(frozen=True)
class Motif:
    rule: str
    shapes: str  # Of `a`, `b` and `c`.
    sizes: tuple
    dtypes: tuple  # One is drawn for all three.
    text: str
    machine: tuple = ()  # Where the rule needs one: traits of the CPU's `Target`, or "records".
    mode: str | None = None
    constant: str = ""  # The inputs that need no gradient.
    off: tuple = ()

    def lines(self, rng):
        text = re.sub(r"<([^<>]*)>", lambda choices: rng.choice(choices[1].split("|")), self.text)
        return tuple(line.strip() for line in text.strip().splitlines())


ATTENTION = ((1, 2), (128, 130, 192), (16, 32))
HIDDEN = "<-inf|-1e4|-1e9|torch.finfo(a.dtype).min>"
AT = "torch.arange(a.shape[2], device=a.device)"
GENERATED = {"machine": tuple(WITHOUT_A_RIVAL.items())}
BEFORE = "<a|a|a.relu()|(a * 2)|a.flip(-1)|a.sign()|torch.cat([a, a], -2)|a[..., 1:, :]>"
AFTER = "<|.relu()| * 2|.mT|.amax(-1)|.to(f32).sum(-2)|.argmin(-1)|.softmax(-1)|.sign() @ b.mT|.flatten()|.cumsum(-1)>"

MOTIFS = (
    Motif(
        "fusion",
        "(p, q), (p, q), (q,)",
        ((3, 8), (17, 70), (1,)),
        WIDE,
        "m0 = (a * b).<sum|amax>(1, keepdim=True)\n m1 = <a - m0|(b + m0).amin(1)|m0 * c>",
    ),
    Motif(
        "reuse-buffers",
        "(p, p), (p, p), (p,)",
        ((5, 8), (1,), (1,)),
        WIDE,
        "m0 = ((a @ b <+|*> c).<relu|sign>() @ b).<abs|neg>() @ a",
    ),
    Motif(
        "hoist-from-broadcast",
        "(p, q), (q,), (p, 1)",
        ((2, 7), (3, 33), (1,)),
        WIDE + NARROW,
        "m0 = a <+|*> <b|c>.expand_as(a).<abs()|to(f64)|floor()|mul(2)>",
    ),
    Motif(
        "one-hot-sum",
        "(p, q), (p, 1), (p, 1)",
        ((2, 9), (12, 70), (1,)),
        WIDE + NARROW,
        "m0 = torch.where(torch.arange(a.shape[1], device=a.device) == whole(b * 8), <c|c|a>, <0|0|0|1>).sum(1)",
    ),
    Motif(
        "one-hot-sum",
        "(p, q), (p,), (q,)",
        ((2, 9), (12, 70), (1,)),
        WIDE,
        "m0 = F.cross_entropy(a, whole(b * 8) % a.shape[1], ignore_index=<0|3>, reduction=<'none'|'sum'>)",
    ),
    Motif(
        "split-reduction",
        "(p, q), (q,), (p, 1)",
        ((1, 2), (65_536, 70_001, 131_075), (1,)),
        ("f32", "bf16", "i32"),
        "m0 = (a <*|-> <b|c>).<sum(1)|amax(1)|argmin(1)|to(f32).var(1)|to(f32).logsumexp(1)|count_nonzero()>",
    ),
    Motif(
        "split-scan",
        "(p, q), (q,), (p, 1)",
        ((1025, 1100, 1280), (2, 3, 17), (1,)),
        ("f32", "bf16", "i32"),
        "m0 = (a <*|-> <b|c>)<|.flip(0)|.flatten().repeat(8)>.<cumsum(0)|cummax(0)[0]|cummin(0)[1]|sign().cumprod(0)>",
    ),
    Motif(
        "cumprod-gradient",
        "(p, q), (q,), (p, 1)",
        ((2, 5), (3, 9), (1,)),
        WIDE + NARROW,
        "m0 = <a|a.relu()|(a * b.round())|(a + c)>.cumprod(<0|1|dim=-1>)",
    ),
    Motif(
        "depthwise-as-sum",
        "(p, 4, q, 7), (4, 1, r, r), (4,)",
        ((1, 2), (9, 12), (1, 2, 3, 3, 5)),
        ("f32", *NARROW),
        "m0 = F.conv2d(<a|a.relu()|a.contiguous(memory_format=torch.channels_last)>, b, <c|None>, <1|1|2|(1, 2)>, "
        "<0|1|(2, 0)|3>, <1|1|(2, 1)>, 4)<|.relu()|.mean((2, 3))>"
        "\n m1 = <F.conv1d(a[:, :, 0], b[:, :, 0], c, 1, 1, 1, 4)|F.conv3d(a[:, :, None], b[:, None], c, 1, 1, 1, 4)>",
    ),
    Motif(
        "windowed-products",
        "(p, 4, q, 7), (4, 4, r, r), (4,)",
        ((1, 2), (9, 12), (1, 2, 3, 3, 5)),
        ("f32", *NARROW),
        "m0 = <F.conv2d(a, b, c, 2, 1)|F.conv2d(a.relu(), b[:, :2], None, 1, (2, 0), (2, 1), 2)|"
        "F.conv2d(a, b, c, 1, 1)|F.conv_transpose2d(a, b, c, 1, 1)|"
        "F.conv1d(a[:, :, 0], b[:, :, 0], c, 1, 2)|F.conv3d(a[:, :, None], b[:, :, None], c, 1, 1)>"
        "<|.relu()|.mean(2)|.softmax(1)|.amax(1)| * 2>",
        **GENERATED,
    ),
    Motif(
        "generate-products",
        "(p, q), (q, r), (r,)",
        ((0, 1, 7, 33, 70), (1, 2, 16, 17, 64, 300), (1, 5, 16, 70)),
        ("f32",),
        f"m0 = ({BEFORE} @ <b|b|b.abs()|(b * c)>< + c|>){AFTER}",
        constant="abc",
    ),
    Motif(
        "unbatch-products",
        "(p, q, r), (p, q, r), (p, r, r)",
        ((2, 3), (16_384, 17_001), (2, 9)),
        ("f32", "f64"),
        "m0 = <a.mT @ b|a.relu().mT @ b + c|(a.mT.contiguous() @ b.sign()).amax(1)>",
        machine=(("launch_time", 1e-3),),
    ),
    Motif(
        "split-short-axis",
        "(p, 1, r), (1, q, r), (q,)",
        ((1, 5), (32, 45), (2, 3, 4)),
        WIDE + NARROW,
        "m0 = ((a - b) * ((a - b).abs().amax(2) <*|+> c)[..., None]).<sum(1)|amax(1)|sum((0, 1))|sum(2)>",
    ),
    Motif(
        "fusion",
        "(p, q), (r, q), (r,)",
        ((3, 8), (5, 17), (4, 30)),
        WIDE,
        "m0 = whole(c * 8) % a.shape[0]\n m1 = a.index_add(0, m0, b * a[m0])"
        "\n m2 = <a|m1|a.sign()>.index_add(0, <m0|m0.flip(0)>, <b|a[m0]|-b * a[m0]>)"
        "\n m3 = (b * a[m0])<.sum(1)|.amax(1)|.softmax(1)>",
    ),
    Motif(
        "rows-and-columns",
        "(p, q), (q,), (p, 1)",
        ((4096, 4160, 4099), (256, 260), (1,)),
        ("f32",),
        "m0 = (a <*|+> <b|c>).<sum|amax>(1)\n m1 = (a <*|-> <b|c>).sum(0)",
        machine=(("processors", 2),),
    ),
    Motif(
        "online-softmax",
        "(p, q), (q,), (p, 1)",
        ((4, 8), (16_392, 20_000), (1,)),
        ("f32", "bf16"),
        "m0 = (a + <b|c>).<softmax|log_softmax>(1)",
        machine=(("processors", 2),),
    ),
    Motif(
        "odd-rows",
        "(p, q), (q,), (p, 1)",
        ((4, 8), (16_385, 16_390), (1,)),
        ("f32", "bf16"),
        "m0 = (a + <b|c>).<softmax(1)|cumsum(1)|argmax(1)|logsumexp(1)>",
        machine=(("processors", 2),),
    ),
    Motif(
        "estimate-tiles",
        "(p, 1, r), (1, q, r), (q,)",
        ((24, 40), (30, 40), (60, 64)),
        ("f32", "bf16"),
        "m0 = (a - b).abs().<sum(2)|amax(2)> * c",
        machine=(("processors", 1),),
    ),
    Motif(
        "quick-functions",
        "(p, q), (p, q), (q,)",
        ((2, 7), (3, 33), (1,)),
        NARROW,
        "m0 = <torch.tanh|torch.exp|torch.erf|torch.sigmoid|F.gelu|F.silu>(a <*|-> <b|c|4>)",
    ),
    Motif(
        "weights-first",
        "(p, q), (r, q), (r,)",
        ((8, 16, 48), (512, 515), (1024, 1030)),
        ("f32",),
        "m0 = F.linear(a, b<, c|>).<relu()|mT|abs()>",
        machine=(("has_slow_blas", False),),
    ),
    Motif(
        "onednn-products",
        "(p, q), (r, q), (r,)",
        ((130, 200), (512,), (512, 520)),
        ("f32",),
        "m0 = <F.linear(a, b, c)|(a @ b.mT)|torch.addmm(a[:, :1], a, b.mT)>.<relu()|mT>",
        machine=(("has_slow_blas", True),),
    ),
    Motif(
        "pad-products",
        "(p, q), (r, q), (r,)",
        ((384, 385), (387, 392), (389, 390)),
        ("bf16",),
        "m0 = <F.linear(a, b, c)|F.linear(a, b)|(a.expand(2, -1, -1) * 1 @ torch.stack([b, -b]).mT)><| * 2|.relu()>",
    ),
    Motif(
        "channels-last",
        "(p, 4, q, r), (4, 4, 3, 3), (4,)",
        ((1, 2), (5, 8), (6, 7)),
        WIDE,
        "m0 = F.conv2d(F.conv2d(a, b, <c|None>, padding=<0|1>).<relu|sign>(), b, stride=<1|2>, padding=1)",
    ),
    Motif(
        "channels-last",
        "(p, 4, q), (4, 4, r), (4,)",
        ((1, 3), (9, 20), (1, 3)),
        WIDE,
        "m0 = F.<conv1d|conv_transpose1d>(a, b, <c|None>, <1|2>, <0|1>).<relu()|softmax(1)|amax(2)|cumsum(2)>",
    ),
    Motif(
        "bias-in-passing",
        "(p, 4, q, r), (4, 4, 3, 3), (4,)",
        ((1, 2), (5, 8), (6, 7)),
        ("f32", "bf16"),
        "m0 = F.<conv2d|conv_transpose2d>(a, b, <c|c|None>, <1|2>, <0|1>)<|.relu()|.mean((2, 3))>",
    ),
    Motif(
        "transposed-by-phases",
        "(2, 64, p, q), (64, 64, r, r), (64,)",
        ((16, 17), (16, 19), (2, 3, 4)),
        ("f32",),
        "m0 = F.conv_transpose2d(a, b, <c|None>, <2|3|(2, 1)>, <0|1|2>, <0|(1, 0)>)<|.relu()|.amax(1)>",
    ),
    Motif(
        "convolution-as-product",
        "(p, 16, q, r), (16, 16, 1, 1), (16,)",
        ((1, 2), (3, 5), (4, 7)),
        ("f32",),
        "m0 = F.conv2d(F.conv2d(a, b, <c|None>).<relu|sign>(), b, stride=<1|2>, padding=<0|0|1>)",
    ),
    Motif(
        "convolution-as-product",
        "(p, 16, q, r), (16, 16, 1, 1), (16,)",
        ((1, 2), (3, 5), (4, 7)),
        NARROW,
        "m0 = F.conv2d(F.conv2d(a, b, padding=1).sign(), b, <c|None>, stride=<1|2>, padding=<0|0|1>).<relu|abs>()",
        constant="abc",
        **GENERATED,
    ),
    Motif(
        "few-channels",
        "(p, 3, q, r), (8, 3, 4, 4), (8,)",
        ((1, 2), (8, 12, 12, 9), (4, 16)),
        ("bf16",),
        "m0 = F.conv2d(a, b, <c|None>, 4)<|.relu()>",
        constant="a",
    ),
    Motif(
        "known-mask",
        "(p, 2, q, r), (p, 2, q, r), (p, 2, q, r)",
        ((1, 2), (5, 16), (8, 16)),
        ("f32", "bf16"),
        f"m0 = F.scaled_dot_product_attention(a, b, c, {AT}[:, None].<ge|ge|le|ne>({AT} <- 0|- 0|- 1|* 0 - 1>))",
    ),
    Motif(
        "known-mask",
        "(p, 2, q, r), (p, 2, q, r), (p, 2, q, r)",
        ((1, 2), (5, 16), (8, 16)),
        ("f32", "bf16"),
        "a, b, c = (x.nan_to_num().clamp(-4, 4) for x in (a, b, c))\n "  # Its two branches spread a NaN differently.
        f"m0 = F.scaled_dot_product_attention(a, b, c, {AT}[:, None].ge({AT})) if torch.compiler.is_compiling() else "
        "F.scaled_dot_product_attention(a, b, c, is_causal=True)",
    ),
    Motif(
        "grouped-attention",
        "(p, 4, q, r), (p, 2, q, r), (p, 2, q, r)",
        ((1, 2), (5, 16), (8, 16)),
        ("f32", "bf16"),
        "m0 = F.scaled_dot_product_attention(a, b.repeat_interleave(2, 1), c.<repeat_interleave(2, 1)|"
        "repeat_interleave(2, dim=1)|repeat(1, 2, 1, 1)>, is_causal=<True|False>)",
    ),
    Motif(
        "written-attention",
        "(p, 4, q, r), (p, 4, q, r), (p, 4, q, r)",
        ATTENTION,
        ("f32", "bf16"),
        f"m0 = a.new_zeros(a.shape[2], a.shape[2]).masked_fill({AT}[:, None].lt({AT} <+ 0|+ 8|* 0 + 3|* 0>), {HIDDEN})"
        "\n m1 = (a @ b.mT </ 4|* 0.125> + m0).softmax(-1) @ c",
    ),
    Motif(
        "generate-products",
        "(p, q), (q, r), (r,)",
        ((0, 1, 7, 33, 70), (0, 1, 2, 17, 64, 130), (1, 5, 16, 70, 260)),
        NARROW,
        f"m0 = ({BEFORE} @ <b|b|b.abs()|(b * c)>< + c|>){AFTER}",
        **GENERATED,
    ),
    Motif(
        "generate-products",
        "(p, q, r), (p, r, q), (r, r)",
        ((1, 3), (2, 20, 70), (3, 16, 40)),
        NARROW,
        f"m0 = ({BEFORE} @ b){AFTER}"
        "\n m1 = <a @ c|(a @ c).sign() * (a @ c.mT)|c @ (c @ b).sign()|F.linear(a, c, c[0])>",
        **GENERATED,
    ),
    Motif(
        "split-float32",
        "(p, q), (q, r), (r,)",
        ((2, 7, 33, 70), (2, 17, 64, 130), (2, 5, 16, 70, 260)),
        ("f32",),
        f"m0 = ({BEFORE} @ <b|b|b.abs()|(b * c)>< + c|>){AFTER}\n m1 = <a.mT @ a|a @ a.mT|F.linear(c, b)|b.mT @ a.mT>",
        **GENERATED,
    ),
    Motif(
        "skip-hidden-blocks",
        "(p, 2, q, r), (p, 2, q, r), (p, 2, q, r)",
        ((1, 2), (70, 130), (8, 16)),
        NARROW,
        f"m0 = {AT}[:, None].<ge|le|lt>({AT}) & (a[<0|:1>, <0|:1>, :, :1] <+|*> b[0, 0, :, 0]).<ge|ne>(0)"
        f"\n m1 = (a @ b.mT / 16).masked_fill(~m0, <-inf|-1e4|torch.finfo(a.dtype).min>)"
        ".<softmax(-1)|sigmoid()> @ c",
        **GENERATED,
    ),
    Motif(
        "joined-scores",
        "(p, q, r), (p, q, r), (p, q, r)",
        ((1, 2), (20, 70), (8, 16)),
        NARROW,
        "m0 = torch.cat([a @ b.mT / 16, c[..., :<1|1|2>]], -1).<softmax(-1)|log_softmax(-1)|sigmoid()>"
        "\n m1 = m0[..., <:|:|1:1 + >a.shape[1]] @ c",
        **GENERATED,
    ),
    Motif(
        "float32-attention",  # Eager's own kernel crashes on the inputs themselves, whose addresses are not aligned.
        "(p, 2, q, r), (p, 2, q, r), (p, 2, q, r)",
        ((1, 2), (64, 70, 130), (8, 24, 32)),
        ("f32",),
        "m0 = F.scaled_dot_product_attention(a / 4, b + 0, c + 0<|, is_causal=True|, b[:, :1, None, :, 0].ge(0)>)",
        **GENERATED,
    ),
    Motif(
        "dropped-weights",
        "(p, q, r), (p, q, r), (p, q, r)",
        ((1, 2), (64, 70), (8, 32)),
        (*NARROW, "f32"),
        "m0 = F.dropout((a @ b.mT / 16).<softmax(-1)|sigmoid()>, 0.5) @ c",
        **GENERATED,
    ),
    Motif(
        "masked-attention",
        "(1, 1, q, r), (1, 1, q, r), (1, 1, q, r)",
        ((1,), (1024, 1030), (8,)),
        NARROW,
        f"m0 = F.scaled_dot_product_attention(a, b, c, ({AT}[:, None] - {AT} <+ 0|- 9>).<abs()|clamp(min=0)>.lt(40))",
        **GENERATED,
    ),
    Motif(
        "row-chunks",
        "(p, q), (r, q), (r,)",
        ((16, 21, 70), (2, 4), (33, 64)),
        ("f32", "bf16"),
        "m0 = F.cross_entropy(F.linear(a, b<|, c>)<|.to(f32)|.tanh()| / 4>, whole(a[:, 0]) % b.shape[0]"
        "<|, reduction='sum'|, ignore_index=1|, label_smoothing=0.25|, reduction='none'>)",
        machine=(("huge_bytes", 1),),
    ),
    Motif(
        "row-chunks",
        "(p, q), (r, q), (r,)",
        ((16, 21, 70), (2, 4), (33, 64)),
        ("f32", "bf16"),
        "m0 = <F.softplus(z := a @ b.T * c[0])|(z := F.linear(a, b, c)).tanh()|(z := a @ b.T).log_softmax(1) * c>"
        ".<sum|mean>()<| + z.logsumexp(1).mean()| * z.square().mean()| - z.sum(0).amax()>",
        machine=(("huge_bytes", 1),),
    ),
    Motif(
        "sliced-rows",
        "(p, q, r), (r, r), (r,)",
        ((1, 3), (40, 67), (96,)),
        ("f32", "bf16"),
        "m0 = (<a + F.linear(a.relu(), b, c)|(a.sign() @ b.sign()).sign() @ b|"
        "(a.mT.contiguous().mT @ b) * a[:1, :, :1]|"
        "a @ b - a.amax(1, keepdim=True)>)<|.softmax(-1)|.amax(-1)|.cumsum(1)|.flatten(0, 1)[None]|.var(-1)|.to(f64)>"
        "<[:, -1]|[:, 0]|[:, 1::3]|[:, 5:9]|[:1]|[..., :2]|.flip(1)[:, :2]> * 2",
    ),
    Motif(
        "one-row",
        "(p, 1, q), (p, q, r), (p, 1, r)",
        ((1, 1, 3), (2, 17, 64, 300), (1, 8, 150, 264)),
        (*NARROW, "f32"),
        "m0 = <a @ b|a.relu() @ b + c|(b.mT @ a.mT).mT|torch.baddbmm(c, a, b, alpha=2, beta=0.5)|a[0] @ b[0].sign()>"
        "\n m1 = m0<|.relu()|.amax(-1)|.sign() @ b.mT|.flatten()>",
    ),
    Motif(
        "split-few-rows",
        "(p, q), (r, q), (r,)",
        ((2, 5, 16), (512, 768, 1024), (33, 72, 150)),
        NARROW,
        "m0 = <F.linear(a / 16, b, c)|a.relu() / 16 @ b.mT|F.linear(a / 16, b.sign())>"
        "\n m1 = m0<|.relu()|.amax(-1)|.softmax(-1)>",
    ),
    Motif(
        "early-loads",
        "(p, q), (q,), (r, q)",
        ((12, 40), (8, 75, 300), (1, 3, 20)),
        (*NARROW, "f32"),
        "m0 = <a.amax(0)|a.cumsum(0)[-1]|a.amin(0).flip(0)> + b\n m1 = (m0 * c)<|.amax(-1)|.softmax(-1)>",
    ),
    Motif(
        "short-products",
        "(2, p, q), (q, r), (r,)",
        ((1, 7, 150), (2, 3, 4), (2, 4, 40)),
        (*NARROW, "f32"),
        f"m0 = {BEFORE} @ b\n m1 = <F.linear(a, b.mT, c)|(b.mT @ a.mT).mT|m0>{AFTER}",
    ),
    Motif(
        "split-keys",
        "(p, 4, 2, r), (p, 2, q, r), (p, 2, q, r)",
        ((1, 3), (5, 64, 130, 300), (8, 24)),
        NARROW,
        # Copies, since cuDNN crashes on the inputs' odd addresses.
        "m0 = F.scaled_dot_product_attention(a[:, :, :<1|1|2>].neg(), b * 1, c * 1,"
        " <None|b[:, :1, None, :, 0].gt(0)|c[:1, 0, :, 0]>, enable_gqa=True)",
        constant="abc",
    ),
    Motif(
        "varying-attention",
        "(p, 2, q, r), (p, 2, q, r), (p, 2, q, r)",
        ((1, 3), (20, 64, 130), (16, 64)),
        NARROW,
        "m0 = F.scaled_dot_product_attention(a * 1, b * 1, c * 1, <None|is_causal=True|b[:, :1, None, :, 0].gt(-2)>)",
        constant="abc",
    ),
    Motif(
        "results-last",
        "(p, q), (q, q), (q,)",
        ((512, 520), (8, 16), (1,)),
        ("f32",),
        "m0 = a @ b\n m1 = m0.repeat(1, 128) <+ 1|* c[0]>",
        machine=("records",),
        mode="reduce-overhead",
    ),
    Motif(
        "cuda-graphs",
        "(p, q), (q, q), (q,)",
        ((3, 8), (4, 17), (1,)),
        WIDE,
        "m0 = (a @ b <+|*> c).relu()",
        mode="reduce-overhead",
    ),
    Motif(
        "tune-tiles",
        "(p, q), (q,), (p, 1)",
        ((512, 515), (1024, 1000), (1,)),
        ("f32",),
        "m0 = (a * b + c).<abs()|sum(1)|amax(0)>",
        mode="max-autotune",
    ),
)
