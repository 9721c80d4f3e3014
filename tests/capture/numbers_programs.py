"""Programs whose numbers are not plain small ints and floats, in the format of `tests/programs/cases.py`."""

import enum
import math
import operator

import numpy as np
import torch

from tests.programs.cases import outcome, registrar

CASES = {}
case = registrar(CASES)

TIMES = [1700000000000000001, 1700000000000000101]


@case
def arithmetic_on_large_items(compile):
    def fn(t):
        a, b, one = t[0].item(), t[1].item(), torch.ones(1, dtype=torch.float64)
        numbers = (b - a) / 8, (a + 1 - b) * 0.5, abs(a - b) / 2, (max(a, b) - min(a, b)) ** 0.5, (3 * b - 3 * a) / 4
        return [one * number for number in (*numbers, math.sqrt(b - a), float(-a + b), (round(b) - int(a)) / 2)]

    return compile(fn)(torch.tensor(TIMES))


@case
def large_item_and_large_literal(compile):
    return compile(lambda t: torch.ones(1) * ((t[1].item() - 1700000000000000000) / 4))(torch.tensor(TIMES))


@case
def large_item_and_varying_int(compile):
    fn = compile(lambda t, start: torch.ones(1) * ((t[1].item() - start) / 4))
    return [fn(torch.tensor(TIMES), TIMES[0] + n) for n in range(3)] + [fn(torch.tensor(TIMES), 2**64)]


@case
def items_whose_sum_leaves_int64(compile):
    fn = compile(lambda t: torch.ones(1) * ((t[0].item() + t[1].item()) / 2**60))
    return fn(torch.tensor([2**62, 2**62 + 5])), fn(torch.tensor([-(2**63), -(2**63)]))


@case(fallback_ok=True)
def items_whose_product_leaves_int64(compile):
    def fn(t):
        a, b = t[0].item(), t[1].item()
        return torch.ones(1) * ((a * b - a * a) / 2**60)

    return compile(fn)(torch.tensor(TIMES))


@case(fallback_ok=True)
def product_of_items_as_an_operand(compile):
    fn = compile(lambda x, t: x * (t[0].item() * t[1].item()))
    return [outcome(fn, torch.ones(1), torch.tensor(pair)) for pair in ([2, 3], [2**31, 2**32], [2**40, 2**40])]


@case(fallback_ok=True)
def unsigned_item_beyond_int64(compile):
    t = torch.tensor([2**63 + 2**12], dtype=torch.uint64)
    return compile(lambda t: torch.ones(1, dtype=torch.float64) * (t.item() // 2**12))(t)


@case
def size_times_a_large_int(compile):
    fn = compile(lambda x, n: x * (x.shape[0] * n), dynamic=True)
    return [outcome(fn, torch.ones(size), n) for size, n in ((2, 3), (3, 2**62), (5, 2**62))]


@case
def large_ints_against_floats(compile):
    fn = compile(lambda x, n: (x + n, x < n, x == n, x // n, torch.full((1,), n)))
    return [fn(torch.tensor([2**53, 2**60 + 1]), n) for n in (2, 3, 2**53 + 1, 2**60 + 1)]


WITH_AN_INT = {
    "clamp": lambda x, n: x.clamp(max=n),
    "clamp_min": lambda x, n: x.clamp(min=n),
    "fill": lambda x, n: x.clone().fill_(n),
    "full": lambda x, n: torch.full((2,), n, dtype=x.dtype),
    "tensor": lambda x, n: torch.tensor([n], dtype=x.dtype),
    "new_tensor": lambda x, n: x.new_tensor([n]),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "where": lambda x, n: torch.where(x > 1, x, n),
    "store": lambda x, n: operator.setitem(y := x.clone(), 0, n) or y,
    "alpha": lambda x, n: x.add(x, alpha=n),
    "pad": lambda x, n: torch.nn.functional.pad(x, (1, 1), value=n),
    "add": lambda x, n: x + n,
    "subtract_from": lambda x, n: n - x,
    "less": lambda x, n: x < n,
    "equal": lambda x, n: x == n,
    "remainder": lambda x, n: x % n,
    "floor_divide": lambda x, n: x // n,
    "divide": lambda x, n: x / n,
    "power": lambda x, n: x**n,
}


def _beyond_its_dtype(name, operation):
    def program(compile):
        seen = []
        for dtype, large in ((torch.int32, 2**32 + 1), (torch.uint8, 300), (torch.float16, 70_000)):
            fn, x = compile(lambda x, n: operation(x, n)), torch.tensor([1, 100, 44], dtype=dtype)
            seen += [outcome(fn, x, n) for n in (large, 2, 3, large + 1, -large, -1, 0, 4)]
        return seen

    program.__name__ = f"varying_int_beyond_its_dtype_in_{name}"
    case(program)


for _name, _operation in WITH_AN_INT.items():
    _beyond_its_dtype(_name, _operation)


@case
def item_beyond_its_dtype(compile):
    fn, x = compile(lambda x, n: x.clamp(max=n.item())), torch.tensor([1, 100, 44], dtype=torch.int8)
    return [outcome(fn, x, torch.tensor(n)) for n in (2, 300, -300, 50)]


@case
def size_beyond_its_dtype(compile):
    fn = compile(lambda x: x.masked_fill(x > 0, x.shape[0]), dynamic=True)
    return [outcome(fn, torch.ones(n, dtype=torch.int8)) for n in (2, 127, 128, 300)]


@case
def varying_float_beyond_its_dtype(compile):
    functions = (lambda x, v: x.clamp(max=v), lambda x, v: torch.full((1,), v, dtype=x.dtype), lambda x, v: x * v)
    seen = []
    for function in (*functions, lambda x, v: torch.tensor([v], dtype=torch.int64), lambda x, v: torch.tensor([v, 1])):
        fn = compile(function)
        seen += [outcome(fn, torch.ones(1, dtype=torch.float16), v) for v in (2.5, 3.5, 1e5, 1e300, math.nan)]
    return seen


NUMPY_NUMBERS = [np.float64(0.1), np.float32(0.1), np.float16(0.1), np.int64(3), np.int32(3), np.uint8(200), np.True_]

WITH_A_NUMBER = {
    "tensor": lambda x, n: (torch.tensor(n), torch.tensor([[n, 1]]), torch.as_tensor([n, 0.5]), torch.asarray(n)),
    "new": lambda x, n: (x.new_tensor([n]), torch.full((2,), n), torch.full_like(x, n), torch.scalar_tensor(n)),
    "arithmetic": lambda x, n: (x * n, n * x, n + x, x.int() + n, n / x, x < n, n < x, x**n),
    "python": lambda x, n: (x * (n + n), x * (n * 0.1), type(n + 1).__name__, isinstance(n, float), x * float(n)),
    "functions": lambda x, n: (torch.where(x > 0, n, 0), x.clamp(max=n), torch.arange(n), x.int().mul(n)),
}


class Level(enum.IntEnum):
    HIGH = 3


class Rate(float, enum.Enum):
    HALF = 0.5


class Metres(float):
    def __mul__(self, other):
        return other * (float(self) * 100)


class Count(int):
    def __radd__(self, other):
        return other - int(self)


def _of_each_type(kind, numbers, name, operation):
    def program(compile):
        return [outcome(compile(lambda x, n: operation(x, n)), torch.tensor([1.0, 2]), n) for n in numbers]

    program.__name__ = f"{kind}_in_{name}"
    case(program)


for _name, _operation in WITH_A_NUMBER.items():
    _of_each_type("numpy_numbers", NUMPY_NUMBERS, _name, _operation)
    _of_each_type("subclasses", [True, Level.HIGH, Rate.HALF, Metres(2.5), Count(3)], _name, _operation)


@case
def numpy_number_beside_a_varying_one(compile):
    fn = compile(lambda x, n, k: (x * torch.tensor([n, k]), x * (n * k), x * (k + n)))
    return [fn(torch.ones(2), np.float32(0.1), k) for k in (0.3, 0.7, 0.9, 2, 3)]


@case
def numpy_number_beside_a_size(compile):
    fn = compile(lambda x, n: (x * (n * x.shape[0]), torch.tensor([n, x.shape[0]])), dynamic=True)
    return [fn(torch.ones(size), np.float64(0.1)) for size in (2, 3)]


@case
def numpy_number_beside_an_item(compile):
    return compile(lambda x, n: x * (n * x.sum().item()))(torch.ones(3, dtype=torch.float64) / 7, np.float32(0.1))


@case
def numpy_number_that_keeps_changing(compile):
    fn = compile(lambda x, rate, n: x * rate + n)
    return [fn(torch.ones(2), np.cos(np.float64(n)), n) for n in np.arange(12)]


@case
def bool_where_an_int_was(compile):
    fn = compile(lambda x, n: (x + n, torch.tensor(n), torch.full((1,), n), x[n]))
    return [fn(torch.tensor([True, False, True]), n) for n in (0, 1, 2, True, False, 1)]
