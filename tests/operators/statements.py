"""The statements that the fuzzer makes programs of.

In a template `{x}`, `{y}` and `{z}` are variables, `{d}` and `{e}` dimensions of `{x}`, `{k}` a small positive number,
`{i}` and `{j}` small integers, `{c}` a constant, `{t}` a dtype, `{b}` a truth and `{s}` a subscript of `{x}`.
"""

import math

import torch

DTYPES = {
    **{"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16, "f16": torch.float16},
    **{"i64": torch.int64, "i32": torch.int32, "i16": torch.int16, "i8": torch.int8, "u8": torch.uint8},
    "b8": torch.bool,
}

VIEWS = """
{x}[{s}]; {x}[{s}]; {x}[{s}]; {x}.transpose({d}, {e}); {x}.movedim({d}, {e}); {x}.unsqueeze({d}); {x}.squeeze({d})
{x}.flatten(); {x}.flatten({d}); {x}.reshape(-1, {k}); {x}.reshape({k}, -1); {x}.reshape({x}.shape[::-1])
{x}.view(-1); {x}.unflatten({d}, (-1, {k})); {x}.expand({k}, *{x}.shape); {x}.expand_as({y}); {x}.select({d}, {i})
{x}.diagonal({i}, {d}, {e}); {x}.unfold({d}, {k}, {k}); {x}.unfold({d}, 2, 1); {x}.chunk({k}, {d})[-1]
{x}.split({k}, {d})[0]; {x}.narrow({d}, {x}.shape[{d}] // 3, {x}.shape[{d}] // 2); {x}.contiguous(); {x}.detach()
{x}.transpose({d}, {e}).reshape({x}.shape); {x}.data
{x}.clone(); {x}.mT; {x}.unbind({d})[{i}]; {x}.contiguous(memory_format=torch.channels_last)
"""
REARRANGEMENTS = """
{x}.flip({d}); {x}.roll({i}, {d}); {x}.roll({i}); torch.cat([{x}, {y}], {d}); torch.cat([{x}, {x} * 2, {x}], {d})
torch.cat([{x}, {y}, {x}, {x} + 1, {y}], {d}); torch.stack([{x}, {y}], {d}); F.pad({x}, ({i}, {j}), value=3)
F.pad({x}, (1, {i}, {j}, 2)); F.pad({x}, ({k}, 1), "reflect"); F.pad({x}, (1, {k}), "replicate"); {x}.tril({i})
F.pad({x}, ({k}, 1), "circular"); {x}.triu({i}); {x}.repeat_interleave({k}, {d}); {x}.tile(({k},))
{x}.diag_embed({i}); {x}.diff(dim={d}); F.interpolate({x}, scale_factor={k}); F.pixel_unshuffle({x}, 2)
"""
ELEMENTWISE = """
{x} + {y}; {x} - {y}; {x} * {y}; {x} + {y}; {x} * {y}; {x} + {c}; {c} - {x}; {x} * {c}; {x} / {c}; {x} // {c}
{x} % {c}; {x} // ({y}.abs() + 1); {x} % ({y}.abs() + 1); {x}.fmod({c}); -{x}; {x}.abs(); {x}.sign(); {x} ** {k}
{x}.relu(); {x}.floor(); {x}.round(); {x}.clamp({i}, {j}); {x}.clamp(min={y}); {x}.maximum({y}); {x}.fmin({y})
{x} < {y}; {x} >= {c}; {x} == {y}; {x} != {c}; {x} & {y}; {x} | {y}; {x} ^ {y}; ~{x}; {x} << {k}; {x} >> {k}
{x}.logical_or({y}); torch.where({x} > 0, {y}, {z}); torch.where({x} > {y}, {c}, {z}); {x}.masked_fill({y} > 0, {c})
{x}.nan_to_num(0, 0, 0).abs().to({t}); {x}.to(f32); {x}.isnan(); {x}.add({y}, alpha={i}); {x}.addcmul({y}, {z})
{x}.sin(); {x}.tanh(); {x}.sigmoid(); {x}.abs().sqrt(); F.gelu({x}); {x} * {x}.shape[{d}]; {x} - {x}.numel() % 7
{x} + torch.arange({x}.shape[-1], device={x}.device); torch.full_like({x}, {c}); {x}.new_ones({y}.shape)
(torch.arange({x}.shape[{d}], device={x}.device) * {i} + {j}) // {k}; torch.arange({x}.numel(), device={x}.device) % {k}
"""
REDUCTIONS = """
{x}.sum({d}, keepdim={b}); {x}.sum({d}); {x}.sum(); {x}.sum(({d}, {e}), keepdim={b}); {x}.amax({d}, keepdim={b})
{x}.amin(({d}, {e})); {x}.max(); {x}.argmax({d}, keepdim={b}); {x}.argmin(); {x}.min({d})[{b}]; {x}.any({d})
{x}.all({d}, keepdim={b}); {x}.sign().prod({d}); {x}.cumsum({d}); {x}.sign().cumprod({d}); {x}.cummax({d})[{b}]
{x}.mean({d}, keepdim={b}); {x}.var({d}, correction=0); {x}.softmax({d}); {x}.logsumexp({d}); {x}.count_nonzero({d})
{x} - {x}.amax({d}, keepdim=True); {x} * {x}.sum({d}, keepdim=True); F.layer_norm({x}, {x}.shape[-1:])
{x}.sum({d}, keepdim=True) + {x}.amax({e}, keepdim=True); F.max_pool2d({x}, 2, {k}, 1, ceil_mode={b})
F.avg_pool1d({x}, 2, {k}); F.adaptive_max_pool1d({x}, {k}); {x} @ {y}; {x} @ {x}.mT; {x}.sort(dim={d}).values
"""
INDEXING = """
{x}.index_select({d}, whole({y}).flatten()[:9] % {x}.shape[{d}]); {x}[whole({y}) % {x}.shape[0] - {x}.shape[0]]
{x}.gather({d}, whole({x}) % {x}.shape[{d}]); {x}[..., whole({y}) % {x}.shape[-1]]; {x}.take(whole({y}) % {x}.numel())
{x}[whole({y}) % {x}.shape[0], ..., whole({z}) % {x}.shape[-1]]; {x}.scatter({d}, whole({x}) % {x}.shape[{d}], {c})
{x}.scatter_add({d}, whole({x}) % {x}.shape[{d}], {y}); {x}.index_fill({d}, whole({y}).flatten() % {x}.shape[{d}], 1)
{x}.scatter_reduce({d}, whole({x}) % {x}.shape[{d}], {x}.flip({e}), "amax", include_self={b})
F.one_hot(whole({x}) % {k}, {k}); {x}.masked_scatter({x} > 0, {x}.flip({d})); {x}[whole({y})]
"""
FOUND_SIZES = """
{x}[{x} > {c}]; {x}.nonzero(); {x}.masked_select({y} > 0); {x}[..., {x}.flatten()[: {x}.shape[-1]] > 0]
{x} * {y}.count_nonzero().item(); {x}.flatten()[: ({y} > 0).sum().item()]; whole({x}).unique()
"""
DRAWS = """
F.dropout({x}, 0.5); {x} * (torch.rand({y}.shape, device={x}.device) < 0.5); {x} + torch.randint_like({x}, {k})
"""
EXTREMES = """
{x}.std({d}); {x}.norm(dim={d}); F.normalize({x}, dim={d}); {x}.cumprod({d}); {x}.prod({d}); {x}.hypot({y}); {x} / {y}
{x}.log_softmax({d}); {x}.masked_fill({y} > 0, -1e9).softmax({d}); F.rms_norm({x}, {x}.shape[-1:]); {x}.lerp({y}, 0.25)
{x}.masked_fill({y} >= 0, torch.finfo(torch.float32).min).softmax({d}); {x}.logaddexp({y}); F.softplus({x}); {x}.expm1()
{x}.abs().log1p(); {x}.abs().rsqrt(); F.silu({x}); F.logsigmoid({x}); {x}.atan2({y}); {x}.reciprocal(); {x}.square()
F.cosine_similarity({x}, {y}, {d}); F.mse_loss({x}, {y}); {x}.logcumsumexp({d}); {x}.addcdiv({y}, {z}); {x}.mean()
"""
HOOKS = """
{x}.register_hook(doubled) if {x}.requires_grad else None
"""
WRITES = """
{x}.add_({y}); {x}.mul_({c}); {x}.copy_({y}); {x}.neg_(); {x}.zero_(); {x}.clamp_({i}, 3); {x}.fill_({c}); {x}.relu_()
{x}[{s}] = {c}; {x}[{s}] = {y}; {x}[{s}] += 1; {x}[{s}] *= {y}; {x}[{x} > {c}] = 1; {x}.masked_fill_({y} > 0, 2)
{x}.copy_({x}.flip({d})); {x}.sub_({x}.amax({d}, keepdim=True)); {x}.cumsum_({d}); {x}.tril_({i})
{x}.index_add_({d}, whole({x}).flatten()[: {x}.shape[{d}]] % {x}.shape[{d}], {x} * 2)
{x}[whole({y}) % {x}.shape[0]] = {c}; torch.add({y} * 1, 1, out={x}) if {x}.shape == {y}.shape else None
torch._foreach_mul_([{x}, {y}], 2); torch._foreach_add_([{x}, {y}], [{y} * 1, {x} * 1]); {x}.data.add_(1)
"""


def _templates(*tables):
    return [template.strip() for table in tables for line in table.strip().splitlines() for template in line.split(";")]


EXPRESSIONS = [_templates(table) for table in (VIEWS, VIEWS, REARRANGEMENTS, ELEMENTWISE, REDUCTIONS, INDEXING)]
EXPRESSIONS[-1] += _templates(FOUND_SIZES)
EXPRESSIONS[3] += _templates(DRAWS)
STATEMENTS = _templates(WRITES)


def whole(x):
    return x.nan_to_num(0, 0, 0).long()


def random_line(rng, variables, name, is_extreme, is_differentiated):
    """A line that binds `name` to a function of `variables`, or writes to one. Many are not valid for their shapes."""
    names = list(variables)
    x = rng.choice(names[-2:] if rng.random() < 0.6 else names)
    rank = max(variables[x].ndim, 1)
    fields = {
        "x": x,
        **{key: rng.choice(names) for key in "yz"},
        **{key: rng.randrange(-rank, rank) for key in "de"},
        **{key: rng.randint(-3, 4) for key in "ij"},
        "k": rng.randint(1, 4),
        "c": rng.choice([2, -3, 1, 0, 4, 0.5, -1.5, 2.0, True, 100, -math.inf]),
        "t": rng.choice(list(DTYPES)),
        "b": rng.random() < 0.5,
        "s": ", ".join(_subscript(rng) for _ in range(rng.randint(1, rank))),
    }
    if rng.random() < 0.18:
        return rng.choice(STATEMENTS).format(**fields)
    if is_differentiated and rng.random() < 0.04:
        return rng.choice(_templates(HOOKS)).format(**fields)
    table = _templates(EXTREMES) if rng.random() < (0.3 if is_extreme else 0.03) else rng.choice(EXPRESSIONS)
    return f"{name} = {rng.choice(table).format(**fields)}"


def _subscript(rng):
    start, stop = (rng.choice(["", "", rng.randint(-4, 5)]) for _ in range(2))
    return rng.choice([":", f"{start}:{stop}", f"{start}:{stop}:{rng.randint(1, 3)}", str(rng.randint(-2, 2)), "None"])
