"""Short programs that nobody tuned for, written from a seed as people write them.

Each is a matrix multiplication, a convolution or nothing, and then two to six activations, norms, pools, reductions,
softmaxes, gathers, scans and resizes. `seed3/17` is the eighteenth program of seed 3, on either device. To read it:

    python -m benchmarks.generated seed3/17
"""

from __future__ import annotations

import linecache
import math
import sys
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import Builder, Workload

SEEDS, PROGRAMS = 20, 100
ELEMENTS = {"cpu": (1 << 10, 1 << 23), "cuda": (1 << 12, 1 << 27)}  # The range of the largest tensor's size.
_TRAINING, _SIXTEEN_BITS = 0.3, 0.5  # Shares of the programs. On the CPU all are in float32.


class Program:
    """It is run as it is written, on tensors without values, so that each line can suit the shape before it."""

    def __init__(self, random: Random, is_training: bool) -> None:
        self.random, self.is_training = random, is_training
        self.makers: dict[str, Callable[[torch.device | str], Tensor]] = {}  # For each argument.
        self.fixed: set[str] = set()  # Arguments that get no gradient.
        self.lines: list[str] = []
        self.values: dict[str, Any] = {"torch": torch, "F": F}
        self.is_balanced = False  # Some sum of `x` is a constant, whose gradient would be only rounding.

    @property
    def shape(self) -> torch.Size:
        return self.values["x"].shape  # type: ignore[no-any-return]

    def argument(self, prefix: str, make: Callable[..., Tensor], is_fixed: bool = False) -> str:
        name = prefix if prefix == "x" else f"{prefix}{len(self.makers)}"
        self.makers[name], self.values[name] = (lambda device: make(device=device)), make(device="meta")
        self.fixed |= {name} if is_fixed else set()
        return name

    def weight(self, *shape: int, terms: int = 1) -> str:
        return self.argument("w", lambda device: torch.randn(shape, device=device) * terms**-0.5)

    def gain(self, *shape: int, is_fixed: bool = False) -> str:
        return self.argument("g", lambda device: torch.rand(shape, device=device) + 0.5, is_fixed)

    def add(self, expression: str) -> None:
        self.values["x"] = eval(expression, dict(self.values))
        self.lines.append(f"    x = {expression}\n")

    def size(self, low: int, high: int) -> int:
        """Often a power of two, and often odd."""
        size = round(math.exp(self.random.uniform(math.log(low), math.log(high))))
        return self.random.choice([size, size | 1, *[1 << size.bit_length() - 1] * 2])

    def dim(self) -> int:
        return self.random.choice(
            [dim for dim, size in enumerate(self.shape) if size > 1][-3:] + [1] * self.has_channels
        )

    @property
    def has_channels(self) -> bool:
        return len(self.shape) > 1 and self.shape[1] > 1

    @property
    def source(self) -> str:
        return f"def program({', '.join(self.makers)}):\n{''.join(self.lines)}    return x\n"


# How a program begins. `elements` is roughly the size of its first result.


def _input(program: Program, *shape: int) -> None:
    program.argument("x", partial(torch.randn, shape), is_fixed=program.random.random() < 0.5)


def _image(program: Program, elements: int, channels: int, rank: int) -> tuple[int, list[int]]:
    """A batch size and the sides of a picture."""
    pixels = max(elements // channels // program.size(1, 64), 6**rank)
    side = min(round(pixels ** (1 / rank)), (0, 1 << 14, 384, 48)[rank])
    sides = [max(program.size(max(side * 3 // 4, 6), max(side, 6)), 6)] * rank
    sides[0] = program.random.choice([sides[0], sides[0], max(sides[0] // 2, 6)])
    return max(elements // channels // math.prod(sides), 1), sides


def _nothing(program: Program, elements: int) -> None:
    if rank := program.random.choice([0, 0, 1, 1, 2, 2, 3]):
        batch, sides = _image(program, elements, channels := program.size(4, 256), rank)
        _input(program, batch, channels, *sides)
    else:
        width = program.size(8, max(min(elements // 2, 1 << 16), 8))
        _input(program, max(elements // width, 2), width)


def _product(program: Program, elements: int) -> None:
    inner, columns = program.size(16, 1024), program.size(16, max(min(elements // 4, 4096), 16))
    rows = max(elements // max(inner, columns), 2)
    batch = [program.size(2, 32)] if rows > 128 and program.random.random() < 0.3 else []
    _input(program, *batch, rows // math.prod(batch), inner)
    if batch and program.random.random() < 0.4:
        program.add(f"x @ {program.weight(*batch, inner, columns, terms=inner)}")
    else:
        program.add(f"F.linear(x, {program.weight(columns, inner, terms=inner)}, {program.weight(columns)})")


def _convolution(program: Program, elements: int) -> None:
    choose = program.random.choice
    rank, kind = choose([1, 2, 2, 2, 2, 3, 3]), choose(["plain"] * 4 + ["transposed"] * 3 + ["depthwise", "grouped"])
    before, after = choose([3, 8, 16, 32, 64]), choose([16, 16, 24, 32, 64, 128])
    window, stride = choose([1, 3, 3, 3, 4, 5][: 6 if rank < 3 else 4]), choose([1, 1, 2])
    groups = {"depthwise": after, "grouped": 4}.get(kind, 1)
    before = before if groups == 1 else after
    growth = stride**rank if kind == "transposed" else 1
    batch, sides = _image(program, elements // growth, max(before, after), rank)
    _input(program, batch, before, *sides)
    channels = (before, after) if kind == "transposed" else (after, before // groups)
    weight = program.weight(*channels, *[window] * rank, terms=before // groups * window**rank)
    name, padding = f"conv{'_transpose' * (kind == 'transposed')}{rank}d", choose([0, 1, 1] * (window > 1) or [0])
    bias = program.weight(after) if program.random.random() < 0.8 else None
    program.add(f"F.{name}(x, {weight}, {bias}, stride={stride}, padding={padding}, groups={groups})")


# What follows. Each gives an expression of `x`, or None if it does not suit the shape.

_ACTIVATIONS = (
    *("torch.relu(x)", "F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)", "torch.tanh(x)", "torch.sigmoid(x)"),
    *("F.leaky_relu(x, 0.1)", "F.hardswish(x)", "F.mish(x)", "F.softplus(x)", "F.elu(x)", "x.clamp(-1.5, 2.0)"),
    *("x * torch.sigmoid(x)", "x / (1 + x.abs())", "(x * x + 0.5) ** -1.5", "torch.where(x > 0, x, x.sin())"),
)


def _activation(program: Program) -> str:
    program.is_balanced = False
    return program.random.choice(_ACTIVATIONS)


def _arithmetic(program: Program) -> str:
    dim = program.dim()
    along = (program.shape[dim], *[1] * (len(program.shape) - dim - 1))
    forms: list[Callable[[], str]] = [
        lambda: f"x + {program.weight(*along)}",
        lambda: f"x * {program.gain(*along)} - 0.5",
        lambda: f"x + {program.weight(*program.shape)}",
        lambda: "x * 0.7 + x.detach()",
        lambda: "x / 2.0",
    ]
    return program.random.choice(forms)()


def _norm(program: Program) -> str | None:
    shape, kind = program.shape, program.random.choice(["layer", "rms", "batch", "batch", "group", "instance", "unit"])
    if kind in ("layer", "rms") and shape[-1] >= 8:
        program.is_balanced, bias = True, f", {program.weight(shape[-1])}" if kind == "layer" else ""
        return f"F.{kind}_norm(x, ({shape[-1]},), {program.gain(shape[-1])}{bias})"
    if kind == "unit" and shape[dim := program.dim()] >= 4:
        return f"F.normalize(x, dim={dim})"
    if not program.has_channels:
        return None
    channels, pixels = shape[1], math.prod(shape[2:])
    affine = partial(lambda: f"{program.gain(channels)}, {program.weight(channels)}")
    if kind == "batch" and not program.is_training:
        return f"F.batch_norm(x, {program.weight(channels)}, {program.gain(channels)}, {affine()})"
    groups = next((n for n in (8, 4, 2) if channels % n == 0 and channels // n * pixels >= 8), None)
    if (
        (kind == "batch" and shape[0] * pixels >= 16)
        or (kind == "group" and groups)
        or (kind == "instance" and pixels >= 16)
    ):
        program.is_balanced = True
        if kind == "instance":
            return "F.instance_norm(x)"
        return (
            f"F.group_norm(x, {groups}, {affine()})"
            if kind == "group"
            else f"F.batch_norm(x, None, None, {affine()}, True)"
        )
    return None


def _pool(program: Program) -> str | None:
    rank = len(program.shape) - 2
    if rank < 1 or min(program.shape[2:]) < 4:
        return None
    forms = [
        "max_pool{}d(x, 2)",
        "max_pool{}d(x, 2)",
        "max_pool{}d(x, 3, 2, 1)",
        "avg_pool{}d(x, 2)",
        "avg_pool{}d(x, 4)",
    ]
    forms += ["avg_pool{}d(x, 3, 1, 1)", "adaptive_avg_pool{}d(x, 3)"] + ["adaptive_avg_pool{}d(x, 1)"] * (
        not program.is_balanced
    )
    return "F." + program.random.choice(forms).format(rank)


def _reduction(program: Program) -> str | None:
    kinds = ["amax", "amin"] + ["sum", "mean", "mean", "logsumexp", "var", "norm", "max"] * (not program.is_balanced)
    kind, dim, keep = program.random.choice(kinds), program.dim(), program.random.random() < 0.5
    spatial = tuple(range(2, len(program.shape)))
    dims = spatial if len(spatial) > 1 and kind not in ("max", "norm") and program.random.random() < 0.4 else (dim,)
    if math.prod(program.shape[dim] for dim in dims) < 3:
        return None
    reduced = f"x.{kind}(dim={dims if len(dims) > 1 else dim}, keepdim={keep or len(program.shape) - len(dims) < 2})"
    if keep and kind in ("mean", "amax") and program.random.random() < 0.5:
        program.is_balanced = True
        return f"x - {reduced}"
    return reduced + ".values" * (kind == "max")


def _softmax(program: Program) -> str:
    program.is_balanced = True
    return f"x.{program.random.choice(['softmax', 'softmax', 'log_softmax'])}({program.dim()})"


def _gather(program: Program) -> str:
    dim = program.dim()
    size, kind = program.shape[dim], program.random.choice(["select", "select", "gather", "flip", "roll", "turn"])
    if kind in ("flip", "roll"):
        return f"x + x.{kind}({'1, ' * (kind == 'roll')}{dim}) * 0.5"
    if kind == "turn":
        return f"x.transpose({dim}, {dim - 1}).contiguous()"
    shape = (size,) if kind == "select" else tuple(program.shape)
    index = program.argument("index", partial(torch.randint, size, shape), is_fixed=True)
    return f"x.{'index_select' if kind == 'select' else 'gather'}({dim}, {index})"


def _scan(program: Program) -> str | None:
    dim = program.dim()
    forms = ["x.cumsum({0})", "x.cumsum({0})", "x.flip({0}).cumsum({0}).flip({0})", "(1 + x.tanh() / {1}).cumprod({0})"]
    return None if program.is_balanced else program.random.choice(forms).format(dim, program.shape[dim])


def _resize(program: Program) -> str | None:
    rank = len(program.shape) - 2
    if rank < 1 or min(program.shape[2:]) < 4:
        return None
    mode = program.random.choice(["nearest", ("linear", "bilinear", "trilinear")[rank - 1]])
    scale = program.random.choice([2.0, 1.5, 0.75] if rank < 3 else [1.25, 0.5])
    if program.random.random() < 0.25:
        return f"F.pad(x, {(1, 2) * rank}, mode={program.random.choice(['constant', 'reflect'])!r})"
    return f"F.interpolate(x, scale_factor={scale}, mode={mode!r})"


_BEGINNINGS = [_nothing] * 3 + [_product] * 3 + [_convolution] * 4
_STEPS: list[Callable[[Program], str | None]] = [_gather, _scan, _resize]
_STEPS += [_activation] * 6 + [_arithmetic] * 3 + [_norm] * 4 + [_pool] * 3 + [_reduction] * 3 + [_softmax] * 2


def write(name: str, device: str) -> tuple[Program, torch.dtype]:
    random = Random(name)
    program = Program(random, is_training=random.random() < _TRAINING)
    is_narrow = random.random() < _SIXTEEN_BITS and device == "cuda"
    low, high = map(math.log, ELEMENTS[device])
    elements = round(math.exp(low + (high - low) * random.random() ** 0.6))  # More are large than tiny.
    random.choice(_BEGINNINGS)(program, elements)
    length, last = len(program.lines) + random.randint(2, 6), None
    while len(program.lines) < length and math.prod(program.shape) > 1:
        step = random.choice(_STEPS)
        is_apt = (step is not last or step is _activation) and (
            step is not _resize or program.shape.numel() <= elements
        )
        if is_apt and (expression := step(program)):
            program.add(expression)
            last = step
    return program, torch.bfloat16 if is_narrow else torch.float32


def workload(name: str, device: str) -> Workload:
    program, dtype = write(name, device)
    torch.manual_seed(0)
    made = {name: make(device) for name, make in program.makers.items()}
    args = tuple(x.to(dtype) if x.is_floating_point() else x for x in made.values())
    scope: dict[str, Any] = {"torch": torch, "F": F}
    filename = f"<{name}>"
    linecache.cache[filename] = (0, None, program.source.splitlines(keepends=True), filename)
    exec(compile(program.source, filename, "exec"), scope)
    if not program.is_training:
        return Workload(scope["program"], args)
    # A fixed random gradient for the result, so that no part of the backward simplifies away.
    fn, direction = scope["program"], torch.randn(program.shape, device=device, dtype=dtype)
    leaves = [x for name, x in zip(made, args, strict=True) if name not in program.fixed] or [args[0]]
    return Workload(lambda *args: (fn(*args) * direction).float().sum(), args, [x.requires_grad_() for x in leaves])


_NAMES = [f"seed{seed}/{number}" for seed in range(SEEDS) for number in range(PROGRAMS)]
WORKLOADS: dict[str, Builder] = {name: partial(workload, name) for name in _NAMES}

if __name__ == "__main__":
    for _name in sys.argv[1:]:
        for _device in ELEMENTS:
            _program, _dtype = write(_name, _device)
            _shapes = ", ".join(f"{name}: {list(make('meta').shape)}" for name, make in _program.makers.items())
            print(
                f"# {_name} on {_device}, {_dtype}{', training' * _program.is_training}. {_shapes}\n{_program.source}"
            )
