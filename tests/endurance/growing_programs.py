"""Programs of any length `n`. Each function gives one, its arguments, and options for `compile`."""

import torch
import torch.nn.functional as F
from torch import nn

PROGRAMS = {}


def repeated(name, step, *shape, **options):
    """`step` applied `n` times over."""

    def make(n):
        def fn(x):
            for turn in range(n):
                x = step(x, turn)
            return x

        return fn, (torch.rand(shape).requires_grad_(name.endswith("in_training")),), options

    PROGRAMS[name] = make


def program(make):
    PROGRAMS[make.__name__] = make
    return make


def shuffled(x):
    return x.reshape(x.shape[0], 4, 29, -1).transpose(1, 2).reshape(x.shape)


repeated("shuffles", lambda x, i: shuffled(x).relu(), 2, 116, 8)
repeated("shuffles_alone", lambda x, i: shuffled(x), 2, 116, 8)
repeated("shuffles_in_training", lambda x, i: shuffled(x).sin(), 2, 116, 8)
repeated("shuffles_of_any_size", lambda x, i: x.t().reshape(x.shape) + 1, 7, 5, dynamic=True)
repeated("permutations", lambda x, i: x.permute(2, 0, 3, 1).reshape(x.shape), 2, 3, 5, 7)
repeated("rolls", lambda x, i: x.roll(i + 1, 0).roll(2, 1), 11, 7)
repeated("flips_and_pads", lambda x, i: F.pad(x, (1, 2), "reflect")[..., 2:-1].flip(-1), 2, 3, 9)
repeated("stencils", lambda x, i: (x + F.pad(x[1:], (0, 1)) + F.pad(x[:-1], (1, 0))) / 3, 64)
repeated("pools", lambda x, i: F.avg_pool2d(x, 3, 1, 1), 1, 2, 6, 6)
repeated("counted_subscripts", lambda x, i: x[(torch.arange(31) * 3 + torch.arange(31) // 2) % 31], 31)
repeated("diamonds", lambda x, i: x.sin() * x.cos() + x, 8)
repeated("diamonds_in_training", lambda x, i: x.sin() * x.cos() + x / 2, 8)
repeated("norms_in_training", lambda x, i: F.layer_norm(x, (16,)) + x.softmax(-1), 4, 16)
repeated("products_in_training", lambda x, i: (x @ x).tanh(), 4, 4)
repeated("growing_concat", lambda x, i: torch.cat([x, x[-1:] + 1]), 2, 3)
repeated("padding_to_a_multiple", lambda x, i: F.pad(x, (0, -x.shape[0] % (i % 5 + 2))), 9, dynamic=True)
repeated("growing_by_a_ninth", lambda x, i: torch.cat([x, x[: x.shape[0] // 9]])[: x.shape[0] + 1], 20, dynamic=True)
repeated("selecting_again", lambda x, i: x[x > -1 - i], 20)


@program
def boolean_subscripts(n):
    return lambda x: [x[x > i / n / 2].sum() for i in range(n)], (torch.rand(64),), {}


@program
def boolean_subscripts_in_training(n):
    return lambda x: sum(x[x > i / n / 2].sum() for i in range(n)), (torch.rand(64, requires_grad=True),), {}


@program
def concat_of_selections(n):
    return lambda x: torch.cat([x[x > i / n / 2] for i in range(n)]), (torch.rand(64),), {}


@program
def items_as_sizes(n):
    return lambda x, k: [x[: k[i].item()].sum() for i in range(n)], (torch.rand(64), torch.arange(n) % 60 + 2), {}


@program
def arithmetic_on_counters(n):
    def fn(x):
        i = torch.arange(31)
        for _ in range(n):
            i = (i * 3 + i // 2) % 31
        return x + i

    return fn, (torch.rand(31),), {}


@program
def arithmetic_on_a_size(n):
    def fn(x):
        k = x.shape[0]
        for _ in range(n):
            k = (k + k // 3) % 1000
        return x * k

    return fn, (torch.rand(31),), {"dynamic": True}


@program
def writes_to_rows(n):
    def fn(x, out):
        for i in range(n):
            out[i] = out[i - 1] * x
        return out

    return fn, (torch.rand(4), torch.rand(n, 4)), {}


@program
def writes_to_rows_in_training(n):
    def fn(x):
        out = x.new_zeros(n, 4)
        for i in range(n):
            out[i] = (x * i).sin()
        return out

    return fn, (torch.rand(4, requires_grad=True),), {}


@program
def many_inputs_and_outputs(n):
    return lambda xs: [x * 2 for x in xs], ([torch.rand(3) for _ in range(n)],), {}


@program
def many_inputs_of_any_size(n):
    return lambda xs: sum(xs), ([torch.rand(3) for _ in range(n)],), {"dynamic": True}


@program
def many_writes_to_inputs(n):
    return lambda xs: [x.mul_(0.5) for x in xs], ([torch.rand(3) for _ in range(n)],), {}


@program
def many_outputs_in_training(n):
    return lambda xs: [x.sin() for x in xs], ([torch.rand(3, requires_grad=True) for _ in range(n)],), {}


@program
def recurrence_in_training(n):
    def fn(cell, xs):
        h, outputs = xs[0], []
        for x in xs:
            outputs.append(h := (cell(h) + x).tanh())
        return torch.stack(outputs)

    return fn, (nn.Linear(4, 4), torch.rand(n, 2, 4)), {}


@program
def many_layers_in_training(n):
    return (
        nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.GELU()) for _ in range(n))),
        (torch.rand(2, 4),),
        {},
    )


@program
def many_effects(n):
    def fn(x, logs):
        for log in logs:
            log["last"] = x = x + 1
        return x

    return fn, (torch.rand(2), [{"last": None} for _ in range(n)]), {}


@program
def many_custom_functions(n):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    def fn(x):
        for _ in range(n):
            x = Doubled.apply(x) / 2
        return x

    return fn, (torch.rand(2, requires_grad=True),), {}


@program
def many_checks(n):
    def fn(x):
        for _ in range(n):
            assert (x >= 0).all()
            x.add_(1)
        return x

    return fn, (torch.rand(4),), {}
