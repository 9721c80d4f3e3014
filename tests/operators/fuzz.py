"""A differential fuzzer: random tensor programs, compiled and run against eager.

A seed decides the program, its inputs, the options that it is compiled with and the observer that calls it. A program
that differs is shrunk and printed. Values are small multiples of a power of two, so most arithmetic is exact. A result
that is not is returned and never used again, so rounding cannot flip a later comparison. `fuzz_many` is the command.
"""

import functools
import math
import random
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.ir.target import Target
from compiler_lab.pipeline.backends import rule_names
from compiler_lab.pipeline.driver import _Driver
from tests.operators import observers
from tests.operators.compare import assert_matches, attempt, brief, copy_of, outcome_of
from tests.operators.conditioning import RoundingOtherwise
from tests.operators.motifs import MOTIFS, Motif
from tests.operators.statements import DTYPES, random_line, whole

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 12, 17, 33, 70)
MOST_ELEMENTS = 40_000
EXPONENTS = (-100, -64, -30, 30, 64, 100)  # Of two. Squares of the outer four leave float32's range.
# As the manual says.
_MAY_HIDE_A_NAN = ("skip-hidden-blocks", "masked-attention", "float32-attention", "varying-attention")
# In the interpreter, eager is the CPU's. It multiplies padding by an infinite weight, which a GPU's does not.
_UNLIKE_THE_CPU = ("depthwise-as-sum",)
_SPREAD = 18  # The bits that one exact tensor spans, which leaves room in float32 for a sum in any order.


@dataclass(frozen=True)
class Program:
    seed: int
    device: str
    sizes: tuple  # For each call, the three sizes that the inputs' shapes are made of.
    dynamic: bool = False
    observer: Callable = observers.plainly
    overlap: str = ""  # `b` is the "same" tensor as `a`, or a "view" or a second "storage" that starts further on.
    exponents: tuple = (0, 0, 0)  # Each input is scaled by two to the power of one.
    inference: str = ""  # The program is in inference mode by a "block" or a "decorator".
    off: tuple = ()
    motif: Motif | None = None
    lines: tuple = ()
    returned: tuple = ()
    rounded: frozenset = frozenset()  # The variables whose values are not exact.

    @property
    def differentiated(self):
        return self.observer in observers.WITH_GRADIENTS

    def source(self, returned=None):
        body = [*self.lines, f"return [{', '.join(self.returned if returned is None else returned)}]"]
        if self.inference == "block":
            body = ["with torch.inference_mode():", *(f"    {line}" for line in body)]
        decorator = "@torch.inference_mode()\n" * (self.inference == "decorator")
        return "\n    ".join([f"{decorator}def program(a, b, c):", *body])

    def function(self, precise=False, returned=None):
        dtypes = {name: torch.float64 if precise and t.is_floating_point else t for name, t in DTYPES.items()}
        helpers = {"inf": math.inf, "whole": whole, "doubled": observers.doubled}
        exec(self.source(returned), namespace := {"torch": torch, "F": torch.nn.functional, **helpers, **dtypes})
        return namespace["program"]

    def inputs(self, sizes, precise=False):
        rng, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
        if self.motif:
            shapes, dtypes = eval(self.motif.shapes, dict(zip("pqr", sizes, strict=True))), self.motif.dtypes
            kinds = zip(shapes, [DTYPES[rng.choice(dtypes)]] * 3, strict=True)
        else:
            common = rng.sample([*sizes, sizes[0]], rng.randint(1, 4))
            kinds = [_shape_and_dtype(rng, common) for _ in range(3)]
        given = zip(kinds, self.exponents, strict=True)
        a, b, c = (self._input(rng, generator, *kind, exponent, precise) for kind, exponent in given)
        if self.overlap:
            b = a if self.overlap == "same" else _further_on(a, self.overlap == "storage")
        for name, x in zip("abc", (a, b, c), strict=True):
            is_constant = self.motif and name in self.motif.constant
            x.requires_grad_(self.differentiated and x.is_floating_point() and not is_constant)
        return [a, b, c]

    def _input(self, rng, generator, shape, dtype, exponent, precise):
        order, gap = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 1, 2])
        order, gap = (order, gap) if rng.random() < (0.15 if self.motif else 0.5) else (sorted(order), 1)
        x = torch.randint(-8, 9, (2 + gap * math.prod(shape),), generator=generator)
        if rng.random() < 0.1 and dtype.is_floating_point and not self.differentiated:
            x = torch.where(x == 8, math.nan, torch.where(x == -8, -math.inf, x))
        if dtype.is_floating_point:
            x = (x * 2.0 ** ((exponent // 8 if dtype == torch.float16 else exponent) - 2)).to(dtype)
            dtype = torch.float64 if precise else dtype
        x = (x > 0 if dtype == torch.bool else x).to(self.device, dtype)
        x = x[1:-1:gap].view([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(shape))])
        return x.detach()  # Eager loses the gradient of a leaf that is a view, once that is written to.

    def variables(self, sizes, precise=False):
        names = ["a", "b", "c", *(line.split()[0] for line in self.lines if line.split()[0].isalnum())]
        torch.manual_seed(self.seed)
        return dict(zip(names, self.function(precise, names)(*self.inputs(sizes, precise)), strict=True))

    def inexact(self, sizes):
        """The variables that differ from float64's, or whose sum would depend on its order. None if it cannot run."""
        ours, precise = (attempt(self.variables, sizes, precise) for precise in (False, True))
        if isinstance(ours, Exception) or isinstance(precise, Exception):
            return None
        if any(x.requires_grad and not x.is_floating_point() for x in ours.values()):  # By a fault of eager's setitem.
            return None
        return {name for name, x in ours.items() if not _is_exact(x, precise[name], any(self.exponents))}

    def is_fair(self, sizes):
        return (inexact := self.inexact(sizes)) is not None and inexact <= self.rounded


def _shape_and_dtype(rng, common):
    shape = [1 if rng.random() < 0.15 else size for size in common[rng.choice([0, 0, 0, 1, 2]) :]]
    return shape, rng.choice([torch.float32] * 8 + list(DTYPES.values()))


def _further_on(x, has_its_own_storage):
    """A tensor laid out as `x` is, one element further on in the same memory."""
    if not has_its_own_storage:
        return x.as_strided(x.shape, x.stride(), x.storage_offset() + 1).detach()
    rest = torch.from_dlpack(x.new_empty(0).set_(x.untyped_storage())[x.storage_offset() + 1 :])
    return rest.as_strided(x.shape, x.stride()).detach()


def _is_exact(x, precise, at_any_scale):
    x, precise = x.detach().double(), precise.detach().double()
    if x.shape != precise.shape or not bool(((x == precise) | (x.isnan() & precise.isnan())).all()):
        return False
    x = x.nan_to_num(0, 0, 0)
    top = math.frexp(float(x.abs().max()))[1] if at_any_scale and x.numel() else 12
    x = x * 2.0 ** min(_SPREAD - top, 1000)
    return torch.equal(x, x.round()) and bool((x.abs() < 2**_SPREAD).all())


def generate(seed, device="cpu", motif=None):
    """Until it is whole it runs on the CPU, since a bad index would end a GPU's process."""
    rng = random.Random(seed)
    program = settings(rng, seed, motif)
    sizes = program.sizes[0]
    if program.motif:
        opened = replace(program, lines=program.motif.lines(rng))
        program = replace(opened, rounded=frozenset(opened.inexact(sizes) or ()))
    variables = program.variables(sizes)
    length = len(program.lines) + (rng.randint(0, 2) if program.motif else rng.randint(2, 12))
    most = max(MOST_ELEMENTS, *(x.numel() for x in variables.values()))
    for number in range(length * (2 if program.motif else 8)):
        if len(program.lines) == length:
            break
        usable = {name: x for name, x in variables.items() if name not in program.rounded}
        line = random_line(rng, usable, f"v{number}", any(program.exponents), program.differentiated)
        if ".data" in line and program.observer is observers.saved_tensors_moved:
            continue  # Autograd cannot see a write through it, so a gradient depends on when the hook made its copy.
        if program.differentiated and re.search(r"_foreach_\w+\(\[(\w+), \1\]", line):
            continue  # Eager's gradient leaves out one of the two updates.
        if device != "cpu" and re.search(r"_foreach_\w+_\(\[\w+, ", line):
            continue  # On a GPU, eager's updates race if the two share memory.
        if "logcumsumexp" in line and program.observer is observers.gradient_penalty and any(program.exponents):
            continue  # A known fault: eager's formula divides by the gradient, which a hook makes us give it in parts.
        longer = replace(program, lines=(*program.lines, line))
        found = attempt(longer.variables, sizes) if _is_small(longer, sizes, most) else Exception()
        if not isinstance(found, Exception) and all(x.numel() <= most for x in found.values()):
            inexact = longer.inexact(sizes)
            if inexact is not None and inexact <= program.rounded | {f"v{number}"}:
                program, variables = replace(longer, rounded=program.rounded | inexact), found
    made = list(variables)[3:]
    share = 0.35 if program.observer in (observers.plainly, observers.one_backward) else 0.6
    returned = tuple(name for name in made if name == made[-1] or name[0] == "m" or rng.random() < share)
    return replace(program, returned=returned, device=device)


def _is_small(program, sizes, most):
    """Two large tensors may broadcast to more than memory holds, so they are tried without values first."""
    if most == MOST_ELEMENTS:
        return True
    found = attempt(replace(program, device="meta", overlap="").variables, sizes)
    return not isinstance(found, Exception) and all(x.numel() <= most for x in found.values())


def _is_huge(program, sizes):
    """Its lines were chosen at other sizes, and at these may need more than memory holds."""
    found = attempt(replace(program, device="meta", overlap="").variables, sizes)
    if isinstance(found, Exception):  # Some line needs values, and those before it may not.
        return bool(program.lines) and _is_huge(replace(program, lines=program.lines[:-1]), sizes)
    return any(x.numel() > 1 << 24 for x in found.values())


def settings(rng, seed, motif=None):
    """A program with no lines yet."""
    motif = motif or (rng.choice(MOTIFS) if rng.random() < 0.12 else None)
    dynamic, sizes = rng.random() < (0.2 if motif else 0.35), []
    while len(sizes) < (3 if dynamic else 1):
        candidate = tuple(map(rng.choice, motif.sizes if motif else [SIZES] * 3))
        sizes += [candidate] * (bool(motif) or math.prod(candidate) * candidate[0] <= MOST_ELEMENTS)
    differentiated = rng.random() < 0.4
    is_extreme, exponent = rng.random() < 0.15, rng.choice(EXPONENTS)
    return Program(
        seed,
        "cpu",
        tuple(sizes),
        dynamic,
        rng.choice(observers.WITH_GRADIENTS if differentiated else observers.FORWARD_ONLY),
        overlap=rng.choice(["same", "view", "storage"]) if rng.random() < 0.15 and not motif else "",
        exponents=tuple(rng.choice([exponent, exponent, 0, -exponent]) * is_extreme for _ in range(3)),
        inference=rng.choice(["block", "decorator"]) if rng.random() < 0.12 and not differentiated else "",
        off=(rng.choice(rule_names()),) if rng.random() < 0.1 else (),
        motif=motif,
    )


def observe(program, fn, sizes, precise=False, inputs=None):
    """All that a caller can see: results, inputs, which of those share memory, gradients, and the next draw."""
    inputs = inputs or program.inputs(sizes, precise)
    torch.manual_seed(program.seed)
    results, more = program.observer(fn, inputs)
    places = [x.untyped_storage().data_ptr() if x.numel() else None for x in (*inputs, *results)]
    flags = [(x.requires_grad, x.is_inference()) for x in results]
    return results, inputs, [places.index(place) for place in places], flags, more, torch.rand(1, device=program.device)


def compiled(program, backend="lab"):
    mode = program.motif.mode if program.motif else None
    options = {"off": (*program.off, *(program.motif.off if program.motif else ()))}
    return lab.compile(program.function(), backend=backend, dynamic=program.dynamic, mode=mode, options=options)


def run(program, backend="lab", fast=None):
    """One of `OUTCOMES`, or "untried" if no call was fair, and a few words on it."""
    fast, is_tried = fast or compiled(program, backend), False
    is_recorded = program.device != "cpu" and program.motif and program.motif.mode == "reduce-overhead"
    for sizes in program.sizes * (4 if is_recorded else 1):
        if sizes != program.sizes[0] and _is_huge(program, sizes):
            continue
        expected = attempt(observe, replace(program, device="cpu"), program.function(), sizes)
        if isinstance(expected, Exception):
            if program.device != "cpu" or program.differentiated:
                continue
        elif not program.is_fair(sizes):
            continue
        elif program.device != "cpu":
            expected = attempt(observe, program, program.function(), sizes)
            torch.cuda.synchronize()  # So that a crash of eager's is not taken for ours.
            if isinstance(expected, Exception):  # Some of its kernels refuse strides that the CPU's take.
                continue
        with _on_its_machine(program):
            actual, is_tried = attempt(observe, program, fast, sizes), True
        hiding = _MAY_HIDE_A_NAN + (_UNLIKE_THE_CPU if program.device == "cpu" else ())
        if program.motif and program.motif.rule in hiding and not isinstance(actual, Exception):
            with suppress(ValueError):  # Another structure is for the comparison to report.
                expected = pytree.tree_map(_without_hidden_nans, expected, actual)
        if program.observer is observers.saved_tensors_moved and outcome_of(fast)[0] == "eager":
            # Some of eager's own derivatives go wrong on tensors that lie so, and then must in the same way.
            moved = attempt(observe, program, functools.wraps(fast)(program.function()), sizes)
            expected = expected if _difference(program, sizes, actual, moved) else moved
        if error := _difference(program, sizes, actual, expected):
            if _is_luck(program, sizes, expected, error):
                return "untried", f"eager is as far from itself when it rounds or adds otherwise: {brief(error)}"
            return "failed", f"with sizes {sizes}: {brief(error)}"
    return outcome_of(fast) if is_tried else ("untried", "")


def _without_hidden_nans(expected, actual):
    is_alike = all(isinstance(x, torch.Tensor) and x.is_floating_point() for x in (expected, actual))
    if not is_alike or (expected.shape, expected.dtype) != (actual.shape, actual.dtype) or not expected.isnan().any():
        return expected
    mended, values = copy_of(expected.detach()), torch.where(expected.isnan(), actual, expected).detach()
    distinct = tuple(slice(None) if step else slice(1) for step in mended.stride())  # It may be expanded.
    mended[distinct] = values[distinct]
    return mended


def _difference(program, sizes, actual, expected):
    return attempt(assert_matches, actual, expected, lambda: observe(program, program.function(True), sizes, True))


def _is_luck(program, sizes, expected, error):
    """Whether the very value that differs does so in eager too, if only rounding changes."""
    if not (which := re.match(r"value (\d+) (errs|loses|differs)", str(error))):
        return False
    position, precise = (
        int(which[1]),
        pytree.tree_leaves(attempt(observe, program, program.function(True), sizes, True)),
    )
    if len(precise) <= position:
        return False
    eagers, truth = pytree.tree_leaves(expected)[position], precise[position]
    for seed in range(8):
        inputs = program.inputs(sizes)
        with RoundingOtherwise(seed) as mode:
            other = pytree.tree_leaves(attempt(observe, program, program.function(), sizes, False, inputs))
        if mode.may_overflow:
            return True
        if len(other) == len(precise) and attempt(assert_matches, other[position], eagers, lambda: truth):
            return True
    return False


def _on_its_machine(program):
    """Both of the CPU's libraries run on any processor, and a plan that is split for recording runs unrecorded."""
    stack, of = ExitStack(), Target.of
    traits = program.motif.machine if program.motif else ()
    if traits == ("records",) and program.device == "cpu":
        stack.enter_context(mock.patch.object(_Driver, "_is_recorded", return_value=True))
    elif traits != ("records",):
        stack.enter_context(mock.patch.object(Target, "of", lambda device: replace(of(device), **dict(traits))))
    return stack


def rules_reached(program):
    """The rules that fire in a program which agrees with eager."""
    outcome, why = run(program, fast=(fast := compiled(program)))
    assert outcome != "failed", describe(program, why)
    graphs = [segment.compiled for segment in history_of(fast).segments if segment.compiled]
    rules = {each.rule for graph in graphs for each in graph.decisions if each.outcome in ("rewritten", "fused")}
    if program.motif.rule == "reuse-buffers":  # It leaves no record but the calling code.
        without = replace(program, off=(*program.off, "reuse-buffers"))
        run(without, fast=(other := compiled(without)))
        rules |= {"reuse-buffers"} if _calling_code(fast) != _calling_code(other) else set()
    return rules


def _calling_code(fast):
    graphs = [segment.compiled for segment in history_of(fast).segments if segment.compiled]
    return [line.text for graph in graphs if graph.executable for line in graph.executable.program.lines]


def shrink(program, backend="lab"):
    """A program that still fails, and from which no one line, result, call or setting can be taken."""

    def smaller():
        for field in ("returned", "lines", "sizes"):
            items = getattr(program, field)
            for n in reversed(range(len(items))):
                yield replace(program, **{field: items[:n] + items[n + 1 :]})
        for line in program.lines[:-1]:
            if program.returned != (name := line.split()[0],) and name.isalnum() and name not in program.returned:
                lines = program.lines[: program.lines.index(line) + 1]
                yield replace(program, lines=lines, returned=(name,))
        for field in _SETTINGS:
            if (plain := getattr(_PLAIN, field)) != getattr(program, field):
                yield replace(program, **{field: plain})
        if program.differentiated and program.observer is not observers.one_backward:
            yield replace(program, observer=observers.one_backward)

    def still_fails(candidate):
        is_whole = candidate.sizes and not isinstance(attempt(candidate.variables, candidate.sizes[0]), NameError)
        defined = {line.split()[0] for line in candidate.lines}
        return is_whole and defined.issuperset(candidate.returned) and run(candidate, backend)[0] == "failed"

    while found := next(filter(still_fails, smaller()), None):
        program = found
    return program


_SETTINGS, _PLAIN = ("dynamic", "observer", "overlap", "exponents", "inference", "off"), Program(0, "cpu", ())


def describe(program, first_reason, backend="lab"):
    """The program once shrunk. A failure may not come back, so its first reason is given too."""
    program = shrink(program, backend)
    inputs = [f"{x.dtype} {list(x.shape)} {x.stride()}" for x in program.inputs(program.sizes[0])]
    unusual = {field: value for field in _SETTINGS if (value := getattr(program, field)) != getattr(_PLAIN, field)}
    settings = [f"{field}={getattr(value, '__name__', value)}" for field, value in unusual.items()]
    notes = [
        ", ".join([f"Seed {program.seed}", *settings, f"sizes={program.sizes}"]),
        "; ".join(inputs),
        run(program, backend)[1],
        f"At first: {first_reason}",
    ]
    return "\n".join([*(f"# {' '.join(note.split())}" for note in notes), program.source()])
