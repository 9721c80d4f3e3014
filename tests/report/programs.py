"""Random straight-line programs, one statement to a line, that can be written with other names and comments."""

import random

import torch

from compiler_lab.fuse.steps import Call, FusedGraph

FIRST_LINE = 5  # Of the body, in the file that the fixture `define` writes.
_STATEMENTS = (
    "{0}.sin()",
    "F.gelu({0})",
    "{0} * {1}",
    "({0} + {1}).relu().reshape(-1, 8).view(-1, 8, 8)",
    "F.linear({0}, {w}, {b})",
    "{0} @ {1}",
    "{0}.transpose(1, 2).tanh()",
    "{0}.softmax(-1)",
    "{0} - {1}.amax(0, keepdim=True)",
    "F.layer_norm({0}, (8,))",
    "{0}.cumsum(1)",
)


def source(seed, disguised=False, breaks=False):
    """Disguised, it has long names, comments and blank lines, and is otherwise the same."""
    chance = random.Random(seed)

    def name(plain):
        return f"a_rather_long_name_for_{plain[::-1]}_in_this_program" if disguised else plain

    values, lines = [name("x")], [f"def f({name('x')}, {name('w')}, {name('b')}):"]
    for number in range(chance.randint(4, 7)):
        operands = values[-1], chance.choice(values)
        code = chance.choice(_STATEMENTS).format(*operands, w=name("w"), b=name("b"))
        values.append(name(f"v{number}"))
        lines.append(f"    {values[-1]} = {code}" + "  # Why.\n" * disguised)
        if breaks and chance.random() < 0.3:
            lines.append(f"    if {values[-1]}.isnan().any(): return" + "  # Never." * disguised)
    return "\n".join([*lines, f"    return {values[-1]}", ""])


def inputs(batch=16, grad=False):
    return torch.randn(batch, 8, 8), torch.randn(8, 8, requires_grad=grad), torch.randn(8, requires_grad=grad)


def schedules(report):
    stages = (stage for segment in report._segments if segment.compiled for stage in segment.compiled.stages)
    return [stage.artifact for stage in stages if isinstance(stage.artifact, FusedGraph)]


def nodes_of(step):
    return [step.node] if isinstance(step, Call) else list(step.nodes)
