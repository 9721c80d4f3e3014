"""A seeded generator of Python programs, and a check that each behaves the same compiled as not.

    python -m tests.capture.random_programs 0 10000

A program mixes control flow, containers, closures, generators, exceptions, mutation of its arguments and
globals, and graph breaks. Its tensors hold small integers, so that results compare exactly.
"""

import contextlib
import io
import random
import sys
import warnings

import torch

import compiler_lab as lab
from compiler_lab.api import history_of

PRELUDE = """
import contextlib, dataclasses, functools, itertools, collections, torch
from compiler_lab import graph_break
counter, shared = 1, [2, 3]

class Box:
    scale = 2
    def __init__(self, n, t):
        self.n, self.t = n, t
    @property
    def double(self):
        return self.n * self.scale
    def bump(self, by=1):
        self.n = (self.n + by) % 50
        return self.n
    def __getitem__(self, index):
        if index > 2:
            raise IndexError(index)
        return self.n + index

class Scope:
    def __init__(self, log, swallow):
        self.log, self.swallow = log, swallow
    def __enter__(self):
        self.log.append(-1)
        return 4
    def __exit__(self, kind, error, traceback):
        self.log.append(-2 if kind is None else -3)
        return self.swallow

@contextlib.contextmanager
def managed(log):
    log.append(-4)
    try:
        yield 5
    finally:
        log.append(-5)

@dataclasses.dataclass
class Pair:
    left: int
    right: int = 7

Point = collections.namedtuple("Point", "x y")
"""

# In a template, I is an integer expression, T a tensor, L a list, D a dictionary, O an object and C a condition.
# A lower-case letter is a variable of that kind.
EXPRESSIONS = {
    "I": [
        "(<I> + <I>)", "(<I> - <I>)", "(<I> * <I> % 31)", "(<I> // (<I> % 5))", "(-<I>)", "len(<L>)", "sum(<L>)",
        "<L>[<I> % 3]", "<D>.get(<K>, <I>)", "<D>[<K>]", "<o>.n", "<o>.double", "<o>.bump(<I>)", "<o>.bump(by=<I>)",
        "<o>[<I> % 4]", "(<I> if <C> else <I>)", "max(<I>, <I>)", "min(<L>, default=0)", "int(<C>)", "counter",
        "(<I> or <I>)", "(<I> and <I>)", "int(<T>.sum())", "<T>[0].item()", "<T>.shape[0]", "<l>.pop()",
        "len(f'{<i>}:{<o>.n!r:>3}')", "(lambda v, w=<I>: v - w)(<I>)", "Pair(<I>).right", "Point(<I>, y=<I>).y",
        "functools.reduce(lambda v, w: v + w, <L>, 0)", "sum(v * 2 for v in <L> if v != <I>)", "<l>.count(<I>)",
        "functools.partial(max, <I>)(<I>)", "<d>.pop(<K>, 0)", "<d>.setdefault(<K>, <I>)", "getattr(<o>, 'extra', 0)",
    ],
    "T": [
        "(<T> + <T>)", "(<T> * <I> % 23)", "(<I> - <T>)", "<T>.flip(0)", "<T>.clone()", "<o>.t", "<t>[:]",
        "torch.where(<T> > <I>, <T>, <T>)", "(<T> if <C> else <T>)", "(<T> // (<T> % 4))", "<T>[<T> % 4]",
        "torch.stack([<T>, <T>]).sum(0)", "sum([<T>, <T>])", "torch.full((3,), <I>)",
    ],
    "L": [
        "[<I>, <I>, <I>]", "(<L> + <L>)[:5]", "<l>[1:]", "[v + <I> for v in <L>]", "sorted(<L>, key=lambda v: -v)",
        "list(reversed(<L>))", "[v * w % 7 for v, w in zip(<L>, <L>)]", "list(<D>.values())", "[*<L>, <I>][-4:]",
        "list(map(abs, <L>))", "list(itertools.islice(itertools.chain(<L>, <L>), 4))", "shared", "list(<o>)",
        "<T>.tolist()", "[i for i, v in enumerate(<L>) if <C>]",
    ],
    "D": ["{<K>: <I>, <K>: <I>}", "{**<D>, <K>: <I>}", "dict(<D>, b=<I>)", "{k: v + 1 for k, v in <D>.items()}"],
    "O": ["Box(<I>, <T>)"],
    "C": [
        "<I> < <I>", "<I> == <I>", "<I> in <L>", "<K> not in <D>", "<T>.sum() > <I>", "not <L>", "(<C> and <C>)",
        "(<C> or <C>)", "<l> is <l>", "<L> == <L>", "any(v > <I> for v in <L>)", "<I> <= <I> < <I>", "<t> is <t>",
        "isinstance(<I>, int)", "hasattr(<o>, 'extra')",
    ],
    "K": ["'a'", "'b'", "'c'"],
}  # fmt: skip
VARIABLES = {"i": "abc", "t": ["x", "y"], "l": ["xs", "ys"], "d": ["table", "other"], "o": ["box", "crate"]}
STATEMENTS = [
    "<i> = <I>", "<i> += <I>", "<t> = <T>", "<t> = <T>", "<t> += <T>.clone()", "<t>[<I> % 4] = <I>", "<l> = <L>",
    "<t>[1:].mul_(2)", "<l>.append(<I>)",
    "<l>.extend(<L>[:2])", "<l>[<I> % 3] = <I>", "<l>.sort()", "<l>[:1] = <L>[:2]",
    "<l> += [<I>]", "del <l>[0]", "<d>[<K>] = <I>", "del <d>[<K>]", "<d>.update(<D>)", "<d> = <D>", "<o>.n = <I>",
    "<o>.t = <T>", "<o>.extra = <I>", "<o>.scale = <I>", "Box.scale = <I>", "<o> = <O>", "counter = <I> % 9",
    "<i>, <i> = <I>, <I>", "<i>, *<l> = <L>", "<i>, <i> = <L>", "print(<I>, <L>)", "print(<T>)", "graph_break()",
    "graph_break()", "log.append(<I>)", "assert <C>, <I>", "<l>.insert(1, <I>)",
]  # fmt: skip
BLOCKS = [
    "if <C>:\n<B>", "if <C>:\n<B>\nelse:\n<B>",
    "for <i> in range(<I> % 4):\n<R>", "for <i> in <L>[:3]:\n<R>\nelse:\n<B>",
    "for _, <i> in zip(range(3), <l>):\n<R>", "for <t> in [<T>, <T>]:\n<R>", "for key, <i> in dict(<D>).items():\n<R>",
    "fuel = [3]\nwhile fuel[0] > 0 and <C>:\n    fuel[0] -= 1\n<W>",
    "try:\n<B>\nexcept (KeyError, IndexError) as error:\n    log.append(type(error).__name__)\n<B>",
    "try:\n<B>\nexcept Exception:\n<B>\nelse:\n<B>", "try:\n<B>\nfinally:\n<B>",
    "try:\n<B>\n    raise ValueError(<I>)\nexcept ValueError as error:\n<B>\n    log.append(str(error))",
    "try:\n<B>\nexcept ArithmeticError:\n<B>\n    raise", "with Scope(log, <C>) as <i>:\n<B>",
    "with managed(log) as <i>:\n<B>", "with torch.no_grad():\n<B>\n    log.append(torch.is_grad_enabled())",
    "match <L>:\n    case [<i>]:\n        log.append(0)\n    case [1, *_] | [_, 2, *_]:\n        log.append(1)",
    "match Pair(<I>, <I>):\n    case Pair(1):\n        log.append(2)\n    case Pair(right=<i>):\n        log.append(3)",
    "if <C>:\n    return <I>", "if <C>:\n    raise KeyError(<I>)",
    "def inner(step=<I>):\n<N>\n<B>\n    return <I> + step\n<i> = inner()",
    "def twice(*args, **kwargs):\n<N>\n<B>\n    return len(args) + len(kwargs)\n<i> = twice(*<L>, **<D>) + twice()",
    "def produce():\n<N>\n    yield <I>\n<B>\n    yield from <L>[:2]\nfor <i> in produce():\n<R>",
    "def guarded():\n<N>\n    try:\n        yield <I>\n        yield <I>\n    finally:\n        log.append(-6)\n"
    "<l> = [v for v in guarded()]",
]  # fmt: skip
DECLARATIONS = "    nonlocal a, b, c, x, y, xs, ys, table, other, box, crate\n    global counter"


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def fill(self, template, depth, indent=0):
        text, *rest = template.split("<")
        for part in rest:
            if len(part) > 1 and part[1] == ">" and part[0].isalpha():
                text += self.hole(part[0], depth, indent) + part[2:]
            else:
                text += "<" + part
        return text

    def hole(self, kind, depth, indent):
        choose = self.random.choice
        if kind in "BRW":
            extra = [f"if {self.hole('C', 1, 0)}:\n    {choose(['break', 'continue'])}"] if kind == "R" else []
            return self.block(indent + 1, extra * (self.random.random() < 0.4), in_while=kind == "W")
        if kind == "N":
            return DECLARATIONS
        if kind.islower():
            return choose(VARIABLES[kind])
        if kind != "K" and (depth <= 0 or self.random.random() < 0.35):
            if kind == "C":
                return f"{choose('abc')} > {self.random.randint(0, 3)}"
            return (
                str(self.random.randint(0, 4))
                if kind == "I" and self.random.random() < 0.4
                else self.hole(kind.lower(), 0, 0)
            )
        return self.fill(choose(EXPRESSIONS[kind]), depth - 1)

    def block(self, indent, extra=(), in_while=False):
        statements = list(extra)
        for _ in range(self.random.randint(3, 6) if indent == 0 else self.random.randint(1, 2)):
            nests = indent < 3 and self.random.random() < 0.45 - 0.1 * indent
            template = self.random.choice(BLOCKS if nests else STATEMENTS)
            statements.append(self.fill(template.replace("fuel", f"fuel{indent}"), 2, indent))
        self.random.shuffle(statements)
        return "\n".join(f"    {line}" for statement in statements for line in statement.split("\n"))

    def program(self):
        start = "    global counter\n    c, y, ys, other, crate = 2, x + 1, [1, 2, 3], {'a': 1}, Box(3, x * 2)"
        end = "    return a, b, c, x, y, xs, ys, table, other, crate.n, crate.t"
        return f"def program(a, b, x, xs, table, box, log):\n{start}\n{self.block(0)}\n{end}\n"


def frozen(value):
    if isinstance(value, torch.Tensor):
        return "tensor", value.tolist()
    if isinstance(value, dict):
        return "dict", frozen(list(value.items()))
    return (type(value).__name__, [frozen(item) for item in value]) if isinstance(value, list | tuple) else repr(value)


def observe(code, wrap):
    """All that four calls return, raise, print and change. The later ones see other values, and aliased arguments."""
    scope = {"__name__": __name__}
    exec(_PRELUDE, scope)
    exec(code, scope)
    function, seen = wrap(scope["program"]), []
    for a, b, aliased in ((1, 2, False), (1, 2, False), (3, 0, False), (2, 5, True)):
        x, table, log = torch.tensor([a, b, 2]), {"a": a, "b": 4}, []
        xs = scope["shared"] if aliased else [b, 1, 3]
        box = scope["Box"](a + 1, x if aliased else torch.tensor([0, 1, 1]))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                result = function(a, b, x, xs, table, box, log)
            except Exception as error:
                result = type(error).__name__, str(error), type(error.__context__).__name__
        changed = x, xs, table, vars(box), log, scope["counter"], scope["shared"], scope["Box"].scale
        seen.append(frozen([result, changed, printed.getvalue(), torch.is_grad_enabled()]))
    return seen, function


_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def check(seed):
    """Returns a description of what went wrong or None, and the number of graphs that ran."""
    source = Writer(seed).program()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code = compile(source, f"<program {seed}>", "exec")
        want, _ = observe(code, lambda function: function)
        got, compiled = observe(code, lambda function: lab.compile(function, backend="eager"))
    history = history_of(compiled)
    graphs = sum(segment.calls for segment in history.segments if segment.fx)
    problems = history.errors + [
        f"call {n}:\n  got  {g}\n  want {w}" for n, (g, w) in enumerate(zip(got, want, strict=True)) if g != w
    ]
    return (f"seed {seed}: {problems[0]}\n{source}" if problems else None), graphs


def main(first, last):
    failures = with_graphs = 0
    for seed in range(first, last):
        problem, graphs = check(seed)
        with_graphs += graphs > 0
        if problem:
            failures += 1
            print(problem, flush=True)
    print(f"{last - first} programs, {with_graphs} ran a graph, {failures} differed")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
