"""Size expressions simplify without ever changing their value."""

import itertools
import operator
import random

import pytest

from compiler_lab.ir import sizes
from compiler_lab.ir.loops import dot, unflatten
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.symbolic import SizeEnv

N = sizes.symbol("n", 2, None, 5)
I, J, K = sizes.symbol("i", 0, 5), sizes.symbol("j", 0, 3), sizes.symbol("k", 0, N - 1)  # noqa: E741
POINTS = [{"n": n, "i": i, "j": j, "k": k} for n in (2, 3, 8) for i in range(6) for j in range(4) for k in {0, n - 1}]
OPERATIONS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (sizes.minimum, min), (sizes.maximum, max)]


def random_expression(rng, depth):
    """An expression, and the same sum done on plain numbers."""
    if depth == 0:
        leaf = rng.choice([N, I, J, K, rng.randint(-8, 12)])
        return leaf, lambda point: point.get(repr(leaf), leaf)
    a, f = random_expression(rng, depth - 1)
    if rng.random() < 0.45:
        divide, b = rng.choice([operator.floordiv, operator.mod]), rng.choice([2, 3, 4, 8, 12, -3, N, 2 * N, N + 1])
        return divide(a, b), lambda point: divide(f(point), eval(repr(b), {}, point))
    (b, g), (symbolic, plain) = random_expression(rng, rng.randrange(depth)), rng.choice(OPERATIONS)
    return symbolic(a, b), lambda point: plain(f(point), g(point))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_and_bounds_hold_at_every_point(seed):
    rng = random.Random(seed)
    for _ in range(250):
        expression, value = random_expression(rng, 4)
        text, top = (compile(repr(x), "", "eval") for x in (sizes.recombine(expression), sizes.upper_bound(expression)))
        low = sizes.lower_bound(expression)
        for point in POINTS:
            assert eval(text, {}, point) == value(point) <= eval(top, {}, point), expression
            assert low is None or low <= value(point), expression


def test_flattening_undoes_unflattening():
    for shape in itertools.permutations([N, 4, 6]):
        flat = sizes.symbol("x", 0, 24 * N - 1)
        assert dot(unflatten(flat, shape), row_major(shape)) == flat


def test_a_branch_on_a_size_is_guarded_once_in_the_users_names():
    env = SizeEnv()
    n = env.symbol("x.shape[0]", 8)
    assert n > 4 and n > 3 and n != 1 and n % 2 == 0
    assert [guard.text(env.describe) for guard in env.guards[1:]] == ["4 < x.shape[0]", "x.shape[0] % 2 == 0"]


def test_equal_sizes_become_one_symbol():
    env = SizeEnv()
    a, b = env.symbol("a", 6), env.symbol("b", 3)
    assert a == 2 * b
    assert repr(a + b) == "3 * s1"
