"""A seeded slice of the fuzzer, and proof that it can fail."""

from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest

from compiler_lab.codegen import cpp
from compiler_lab.fuse import inline
from compiler_lab.prims import elementwise
from compiler_lab.prims.lowerings import views
from tests.operators import fuzz

pytestmark = pytest.mark.filterwarnings("ignore")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("engine", "seeds"),
    [
        ("cpp", range(60)),
        ("interpreter", range(60, 70)),
        pytest.param("gpu", range(75, 175), marks=pytest.mark.gpu),
        slow("cpp", range(1000, 4000)),
        slow("interpreter", range(4000, 4500)),
    ],
    ids=str,
)
def test_random_programs_match_eager(engine, seeds):
    context, outcomes = nullcontext, Counter()
    if engine == "interpreter":
        pytest.importorskip("triton")
        from tests.compiler.interpreter import interpreted_triton as context
    with context():
        for seed in seeds:
            program = fuzz.generate(seed, "cuda" if engine == "gpu" else "cpu")
            outcome, _ = fuzz.run(program)
            assert outcome != "failed", fuzz.describe(fuzz.shrink(program))
            outcomes[outcome] += 1
    assert outcomes["generated"] + outcomes["library"] > 0.7 * len(seeds)


FAULTS = {
    "slices start at 0": lambda: mock.patch.object(views, "_start", lambda x, dim, start: 0),
    "counters add wrongly": lambda: mock.patch.dict(inline._ON_INDICES, {elementwise.sub: lambda a, b: a + b}),
    "sums multiply": lambda: mock.patch.dict(cpp._OPERATORS, {"sum": "*"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_shrunk(fault):
    with FAULTS[fault]():
        programs = map(fuzz.generate, range(300))
        failing = next(program for program in programs if fuzz.run(program)[0] == "failed")
        assert len(fuzz.shrink(failing).lines) <= 4
    assert fuzz.run(failing)[0] != "failed"
