"""A differential fuzzer: random tensor programs, compiled and run against eager.

A seed decides the program, whether its sizes are symbolic, and whether gradients are compared. A program that
differs is shrunk and printed. Values are small multiples of a quarter, so most arithmetic is exact. A result that is
not is returned and never used again, so rounding cannot flip a later comparison. `fuzz_many` is the command.
"""

import math
import random
from dataclasses import dataclass, replace

import torch

import compiler_lab as lab
from tests.operators.compare import assert_matches, attempt, brief, gradients, outcome_of
from tests.operators.statements import DTYPES, random_line, whole

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 12, 17, 33, 70)
MOST_ELEMENTS = 40_000


@dataclass(frozen=True)
class Program:
    seed: int
    device: str
    sizes: tuple  # For each call, the three sizes that the inputs' shapes are made of.
    dynamic: bool
    differentiated: bool
    lines: tuple = ()
    returned: tuple = ()
    rounded: frozenset = frozenset()  # The variables whose values are not exact.

    def source(self, returned=None):
        names = self.returned if returned is None else returned
        return "\n    ".join(["def program(a, b, c):", *self.lines, f"return [{', '.join(names)}]"])

    def function(self, precise=False, returned=None):
        dtypes = {name: torch.float64 if precise and t.is_floating_point else t for name, t in DTYPES.items()}
        namespace = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "whole": whole, **dtypes}
        exec(self.source(returned), namespace)
        return namespace["program"]

    def inputs(self, sizes, precise=False):
        rng, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
        common = rng.sample([*sizes, sizes[0]], rng.randint(1, 4))
        return [self._input(rng, generator, common, precise) for _ in range(3)]

    def _input(self, rng, generator, common, precise):
        shape = [1 if rng.random() < 0.15 else size for size in common[rng.choice([0, 0, 0, 1, 2]) :]]
        dtype = rng.choice([torch.float32] * 8 + list(DTYPES.values()))
        order, gap = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 1, 2])
        order = order if rng.random() < 0.4 else sorted(order)
        x = torch.randint(-8, 9, (1 + gap * math.prod(shape),), generator=generator)
        if rng.random() < 0.1 and dtype.is_floating_point and not self.differentiated:
            x = torch.where(x == 8, math.nan, torch.where(x == -8, -math.inf, x))
        if dtype.is_floating_point:
            x, dtype = x / 4, torch.float64 if precise else dtype
        x = (x > 0 if dtype == torch.bool else x).to(self.device, dtype)[1::gap]
        x = x.view([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(shape))])
        # Eager loses the gradient of a leaf that is a view, once that is written to.
        return x.detach().requires_grad_(self.differentiated and dtype.is_floating_point)

    def variables(self, sizes, precise=False):
        names = ["a", "b", "c", *(line.split()[0] for line in self.lines if line.split()[0].isalnum())]
        return dict(zip(names, self.function(precise, names)(*self.inputs(sizes, precise)), strict=True))

    def is_fair(self, sizes):
        """Whether all but `rounded` are as in float64, and small enough for a sum in any order to be exact."""
        ours, precise = (attempt(self.variables, sizes, precise) for precise in (False, True))
        if isinstance(ours, Exception) or isinstance(precise, Exception):
            return False
        if any(x.requires_grad and not x.is_floating_point() for x in ours.values()):  # By a fault of eager's setitem.
            return False

        def is_exact(x, y):
            x, y = (value.detach().double().nan_to_num(1000, 1001, 1002) for value in (x, y))
            return torch.equal(x, y) and torch.equal(x * 64, (x * 64).round()) and bool((x.abs() < 4096).all())

        return all(name in self.rounded or is_exact(x, precise[name]) for name, x in ours.items())


def generate(seed, device="cpu"):
    rng = random.Random(seed)
    dynamic = rng.random() < 0.35
    sizes = []
    while len(sizes) < (3 if dynamic else 1):
        candidate = tuple(rng.choice(SIZES) for _ in range(3))
        sizes += [candidate] * (math.prod(candidate) * candidate[0] <= MOST_ELEMENTS)
    program = Program(seed, "cpu", tuple(sizes), dynamic, differentiated=rng.random() < 0.2)
    variables, length = program.variables(sizes[0]), rng.randint(2, 12)
    for number in range(length * 8):
        if len(program.lines) == length:
            break
        usable = {name: x for name, x in variables.items() if name not in program.rounded}
        longer = replace(program, lines=(*program.lines, random_line(rng, usable, f"v{number}")))
        found = attempt(longer.variables, sizes[0])
        if not isinstance(found, Exception) and all(x.numel() <= MOST_ELEMENTS for x in found.values()):
            for candidate in (longer, replace(longer, rounded=longer.rounded | {f"v{number}"})):
                if candidate.is_fair(sizes[0]):
                    program, variables = candidate, found
                    break
    made = list(variables)[3:]
    returned = tuple(name for name in made if name == made[-1] or rng.random() < 0.35)
    return replace(
        program, returned=returned, device=device
    )  # Until now, a bad index would have ended a GPU's process.


def observe(program, fn, sizes, precise=False):
    """All that a caller can see: results, inputs, which of those share memory, and gradients."""
    inputs = program.inputs(sizes, precise)
    results = fn(*inputs)
    places = [x.untyped_storage().data_ptr() if x.numel() else None for x in (*inputs, *results)]
    sharing = [places.index(place) for place in places]
    return results, inputs, sharing, gradients(results, inputs) if program.differentiated else ()


def run(program, backend="lab"):
    """One of `OUTCOMES`, and a few words on it."""
    fast = lab.compile(program.function(), backend=backend, dynamic=program.dynamic)
    for sizes in program.sizes:
        expected = attempt(observe, replace(program, device="cpu"), program.function(), sizes)
        if isinstance(expected, Exception):
            if program.device != "cpu" or program.differentiated:
                continue
        elif not program.is_fair(sizes):
            continue
        elif program.device != "cpu":
            expected = observe(program, program.function(), sizes)
        actual = attempt(observe, program, fast, sizes)
        try:
            assert_matches(actual, expected, lambda s=sizes: observe(program, program.function(True), s, True))
        except AssertionError as error:
            return "failed", f"with sizes {sizes}: {brief(error)}"
    return outcome_of(fast)


def shrink(program, backend="lab"):
    """A program that still fails, and from which no one line, result or call can be taken."""

    def smaller():
        for field in ("returned", "lines", "sizes"):
            items = getattr(program, field)
            for n in reversed(range(len(items))):
                yield replace(program, **{field: items[:n] + items[n + 1 :]})
        for line in program.lines[:-1]:
            if program.returned != (name := line.split()[0],) and name.isalnum() and name not in program.returned:
                lines = program.lines[: program.lines.index(line) + 1]
                yield replace(program, lines=lines, returned=(name,))
        yield from [replace(program, dynamic=False)] * program.dynamic
        yield from [replace(program, differentiated=False)] * program.differentiated

    def still_fails(candidate):
        is_whole = candidate.sizes and not isinstance(attempt(candidate.variables, candidate.sizes[0]), NameError)
        defined = {line.split()[0] for line in candidate.lines}
        return is_whole and defined.issuperset(candidate.returned) and run(candidate, backend)[0] == "failed"

    while found := next(filter(still_fails, smaller()), None):
        program = found
    return program


def describe(program, first_reason, backend="lab"):
    """The program once shrunk. A failure may not come back, so its first reason is given too."""
    program = shrink(program, backend)
    inputs = [f"{x.dtype} {list(x.shape)} {x.stride()}" for x in program.inputs(program.sizes[0])]
    settings = f"dynamic={program.dynamic}, gradients={program.differentiated}, sizes={program.sizes}"
    notes = [
        f"Seed {program.seed}, {settings}",
        "; ".join(inputs),
        run(program, backend)[1],
        f"At first: {first_reason}",
    ]
    return "\n".join([*(f"# {' '.join(note.split())}" for note in notes), program.source()])
