"""The work of compiling, and the code that comes out, grow no faster than the program. Work is counted in calls."""

import copy
import cProfile

import pytest

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.runtime import cpp_build
from tests.endurance.growing_programs import PROGRAMS
from tests.operators.compare import assert_agrees, outcome_of

QUICK = ("shuffles", "shuffles_of_any_size", "arithmetic_on_counters", "padding_to_a_multiple", "boolean_subscripts")
EACH = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PROGRAMS]
# Each part's offset is the sum of all the sizes before it, so the text of the offsets is quadratic.
QUADRATIC = ("concat_of_selections",)


class Compiled(BaseException):
    pass


def work(name, length, monkeypatch):
    """The calls made until the kernels would be built, and the length of their source."""

    def stop(kernels):
        raise Compiled(sum(len(kernel.source) for kernel in kernels))

    monkeypatch.setattr(cpp_build, "build", stop)
    fn, args, options = PROGRAMS[name](length)
    with cProfile.Profile() as profile, pytest.raises(Compiled) as raised:
        lab.compile(fn, **options)(*args)
    return sum(entry.callcount for entry in profile.getstats()), raised.value.args[0]


@pytest.mark.parametrize("name", EACH)
def test_work_and_code_grow_with_the_program(name, monkeypatch):
    work(name, 2, monkeypatch)  # What is done once in a process is left out.
    (calls, text), (more_calls, more_text) = (work(name, length, monkeypatch) for length in (12, 72))
    most = 36 if name in QUADRATIC else 9
    assert more_calls < most * calls and more_text < 1.5 * most * text


@pytest.mark.parametrize("name", EACH)
def test_a_long_program_is_right(name):
    fn, args, options = PROGRAMS[name](24)
    fast = lab.compile(fn, **options)
    assert_agrees(lambda each: each(*copy.deepcopy(args)), fast, fn)
    assert outcome_of(fast)[0] in ("generated", "library", "fallback")
    assert all(segment.compiled.kernels for segment in history_of(fast).segments)
