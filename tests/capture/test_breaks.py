"""Breaks: where capture resumes, what is said of them, and what is deferred instead."""

import io
import itertools
import json
import logging
import threading
import traceback
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.capture import hook
from compiler_lab.capture.interpreting import interpreter
from tests.capture.support import agrees, compiled, graphs, ramp, reasons, recompiles
from tests.programs.cases import same

needs_hook = pytest.mark.skipif(hook.unavailable_reason() is not None, reason="the frame hook cannot be built")


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def test_a_break_in_a_callee_says_where_and_why_and_resumes_there():
    def inner(y, count):
        if y.sum() > 0:
            y = y * count
        return y.cos()

    def outer(x):
        return inner(x.sin(), 3) + x

    fast = agrees(outer, ramp(2, 1), breaks=1)
    (found,) = history_of(fast).breaks
    assert (found.filename, found.line, found.count) == (__file__, line_of(inner, 1), 2)
    assert [span.function for span in found.stack] == ["outer", "inner"]
    assert found.live == {"y": "f32[2, 1]", "count": "3"}
    assert "depends on tensor values" in found.reason
    assert "torch.where" in found.hint
    before, after = graphs(fast)
    assert before.ends_in is after.resumes is found
    assert [node.name for node in after.fx.graph.nodes if node.op.startswith("call")] == ["mul", "cos", "add"]


def test_a_break_in_a_library_is_put_at_the_users_line():
    def f(x, lengths):
        return nn.utils.rnn.pack_padded_sequence(x * 2, lengths).data + 1

    (found,) = history_of(agrees(f, ramp(3, 2), torch.tensor([3, 1]), breaks=1)).breaks
    assert (found.filename, found.line) == (__file__, line_of(f, 1))
    assert found.stack[-1].filename.endswith("rnn.py")


@pytest.mark.parametrize(
    ("function", "cause", "hint"),
    [
        (lambda x: x * ((x + 1).sum().item() > 0), "item()", "Keep the value as a tensor"),
        (lambda x: sum(x[x > 1]) + 1, "size", "masked_fill"),
        (lambda x: torch.from_numpy(np.ones(3)) + x, "numpy", "torch"),
        (lambda x: x + len((x * 2).numpy()), "another library", "NumPy"),
    ],
)
def test_the_hint_fits_the_cause(function, cause, hint):
    fast = compiled(function)
    assert same(fast(ramp(3)), function(ramp(3))) is None
    assert any(cause in each.reason and hint in each.hint for each in history_of(fast).breaks), reasons(fast)
    assert graphs(fast)


def test_a_loop_with_a_break_compiles_its_body_once():
    def f(x, steps):
        total = 0.0
        for step in range(steps):
            x = x.cos() + step
            total += x.sum().tolist()
        return x, total

    fast = agrees(f, ramp(3), 2000, breaks=1)
    assert len(graphs(fast)) == 2
    assert max(segment.calls for segment in graphs(fast)) == 2 * 1999
    assert len(history_of(fast).segments) <= 6


def test_layers_of_one_kind_share_their_segments():
    class Gated(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > -1e9 else x

    class Stack(nn.ModuleList):
        def forward(self, x):
            for i in range(len(self)):
                x = self[i](x)
            return x

    for model in (nn.Sequential(*(Gated(2, 2) for _ in range(40))), Stack(Gated(2, 2) for _ in range(40))):
        fast = compiled(model)
        assert same(fast(ramp(2)), model(ramp(2))) is None
        assert len(graphs(fast)) <= 5
        assert sum(segment.calls for segment in graphs(fast)) == 80


def test_an_exception_at_a_break_reaches_the_handler_and_capture_goes_on():
    def f(x):
        try:
            return x * (x * 2).tolist()[0] * int("many" * len(x.tolist()))
        except ValueError:
            return x.neg()

    fast = compiled(f)
    assert fast(ramp(2)).tolist() == [-1, -2]
    assert "neg" in graphs(fast)[-1].fx.code


def test_the_exception_that_the_caller_is_handling_is_seen():
    def f(x):
        try:
            return {}["missing"]
        except KeyError as error:
            return x + 1, type(error.__context__).__name__

    fast = agrees(f, ramp(1))
    try:
        raise OSError
    except OSError:
        assert fast(ramp(1))[1] == "OSError"
    assert len(graphs(fast)) == 2


def test_an_iterator_that_cannot_be_made_again_is_made_by_python():
    def f(x):
        for a, b in itertools.product((1, 2), (3, 4)):
            lab.graph_break()
            x = x * a + b
        return x

    agrees(f, ramp(2), breaks=2)


def test_an_abandoned_generator_cleans_up_when_eager_would():
    def values(log):
        try:
            yield from (1, 2)
        finally:
            log.append("closed")

    def f(x, log):
        x = x * next(values(log))
        log.append("after")
        return x

    fast, log = compiled(f), []
    fast(ramp(2), log)
    assert log == ["closed", "after"]
    assert graphs(fast)


def test_a_library_call_is_one_break_however_much_of_it_is_unsupported():
    agrees(lambda x: (x + 1) * json.loads('{"gain": [2, 3]}')["gain"][0], ramp(2), breaks=1)


def test_locals_sees_the_real_frame():
    def f(x):
        doubled = x * 2  # noqa: F841
        return eval("doubled + x")

    agrees(f, ramp(2), breaks=1)


def test_printing_logging_and_warning_are_deferred_in_order(capsys, caplog):
    logger = logging.getLogger("deferred")

    def f(x, seen):
        print("start", seen, x)
        seen.append(1)
        y = x * 2
        logger.warning("sum %s", y.sum())
        warnings.warn("careful", stacklevel=1)
        print(f"{y.sum():.1f} {y.max().item():.2f} {y}", seen, sep="|")
        return y + 1

    fast = compiled(f, fullgraph=True)
    with pytest.warns(UserWarning, match="careful") as caught:
        fast(ramp(2), [])
    assert capsys.readouterr().out == "start [] tensor([1., 2.])\n6.0 4.00 tensor([2., 4.])|[1]\n"
    (record,) = caplog.records
    assert (record.getMessage(), record.lineno, record.funcName) == ("sum tensor(6.)", line_of(f, 4), "f")
    assert (caught[0].filename, caught[0].lineno) == (__file__, line_of(f, 5))
    assert len(graphs(fast)) == 1


def test_printing_a_tensor_that_is_overwritten_later_is_a_break():
    def f(x, file):
        y = x * 2
        print(y, file=file)
        return y.add_(1)

    fast, file = compiled(f), io.StringIO()
    fast(ramp(1), file)
    assert file.getvalue() == "tensor([2.])\n"
    assert len(graphs(fast)) == 2


def test_a_value_is_read_before_a_write_to_an_input_that_overlaps():
    def f(x, y):
        before = x.item()
        y.add_(1)
        return before

    fast, store = compiled(f), ramp(2)
    assert (fast(ramp(1), ramp(2)), reasons(fast)) == (1, [])
    assert fast(store[:1], store) == 1
    assert len(graphs(fast)) == 2


@pytest.mark.filterwarnings("error")
def test_a_warning_that_is_an_error_stops_what_follows():
    def f(x):
        x.add_(1)
        warnings.warn("stop", stacklevel=1)
        x.add_(10)

    fast, x = compiled(f), ramp(1)
    with pytest.raises(UserWarning, match="stop"):
        fast(x)
    assert x.item() == 2
    assert graphs(fast)


def test_a_check_on_values_is_no_break_and_still_raises():
    def f(x, log):
        log.append("before")
        x.mul_(2)
        if not (x > 0).all():
            raise ValueError(f"negative: {x.min().item()}")
        log.append("after")
        return x.log()

    fast, x, log = agrees(f, ramp(2), []), -ramp(2), []
    with pytest.raises(ValueError, match=r"negative: -4\.0"):
        fast(x, log)
    assert (x.tolist(), log) == ([-2, -4], ["before"])


def test_a_failing_graph_restores_the_generator_and_the_grad_mode():
    def f(x, index):
        noise = torch.rand(2)
        try:
            with torch.no_grad():
                return x[index] + noise
        except IndexError:
            return noise, torch.is_grad_enabled()

    fast = agrees(f, ramp(2), torch.tensor([0, 5]))
    assert "raised IndexError" in history_of(fast).notes[0]


def failing(x, how):
    if how == "raise":
        raise KeyError("mine")
    lab.graph_break() if how == "after a break" else None
    return x[torch.tensor([9])] if how == "index" else x @ torch.ones(5)


@pytest.mark.parametrize("how", ["raise", "shapes", "index", "after a break"])
def test_an_exception_keeps_its_type_message_and_lines(how):
    def f(x):
        return failing(x + 1, how)

    seen = []
    for function in (f, fast := compiled(f), fast):
        with pytest.raises((KeyError, IndexError, RuntimeError)) as caught:
            function(ramp(2))
        frames = [(each.name, each.lineno) for each in traceback.extract_tb(caught.tb) if each.filename == __file__]
        seen.append((caught.type, str(caught.value), frames, caught.value.__context__))
    assert seen[0] == seen[1] == seen[2]
    assert graphs(fast)


def test_fullgraph_raises_at_the_first_break_before_anything_runs():
    def f(x, log):
        log.append(1)
        return x if x.sum() > 0 else -x

    log = []
    with pytest.raises(lab.GraphBreakError, match=rf"test_breaks.py:{line_of(f, 2)}: return x if.*\n.*\n.*torch.where"):
        compiled(f, fullgraph=True)(ramp(2), log)
    assert log == []
    with pytest.raises(KeyError):
        compiled(failing, fullgraph=True)(ramp(2), "raise")
    with pytest.raises(RuntimeError, match="size"):
        compiled(failing, fullgraph=True)(ramp(2), "shapes")


def test_endless_recursion_raises_recursion_error():
    def f(x):
        return f(x + 1)

    fast = compiled(f)
    with pytest.raises(RecursionError):
        fast(ramp(1))
    assert "nested more than" in reasons(fast)[0]


def test_a_million_iterations_are_not_unrolled():
    def count(n):
        total = 0
        for i in range(n):
            total += i
        return total

    fast = agrees(lambda x: (x + 1) * count(1_000_000) + 1, ramp(2), breaks=1)
    assert "too long to unroll" in reasons(fast)[0]
    assert len(graphs(fast)) == 2


def test_an_interrupt_during_capture_leaves_nothing_behind(monkeypatch):
    def f(x):
        with torch.no_grad(), torch.autocast("cpu"), torch.inference_mode():
            return x.sin()

    def interrupt(*args):
        raise KeyboardInterrupt

    fast = compiled(f)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("compiler_lab.proxy.mode.infer", interrupt)
        fast(ramp(2))
    assert torch.is_grad_enabled()
    assert not (
        torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled() or torch._C._len_torch_dispatch_stack()
    )
    other = threading.Thread(target=fast, args=(ramp(2),))
    other.start()
    other.join(60)
    assert len(graphs(fast)) == 1


def test_a_fault_of_ours_costs_nothing_but_speed(monkeypatch):
    monkeypatch.setitem(interpreter.STEPS, "store", None)
    log = []

    def f(x):
        log.append(1)
        y = x + 1
        return y

    fast = compiled(f)
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert fast(ramp(1)).item() == 2
    assert log == [1]
    assert len(history_of(fast).errors) == 1


class Lazy:
    """Capture breaks at the operator, so Python calls the method, and only the hook can catch it."""

    def __init__(self, x):
        self.x = x

    def __add__(self, other):
        return self.x.sin() + other if self.x.sum() > 0 else self.x.cos()


@needs_hook
def test_the_hook_catches_what_eager_code_calls():
    fast = agrees(lambda x: (Lazy(x) + 1) * 2, ramp(2), breaks=1)
    assert any(segment.name.startswith("Lazy.__add__") and "sin" in segment.fx.code for segment in graphs(fast))
    assert not hook.load().is_installed()
    assert recompiles(fast) == []


@needs_hook
def test_the_hook_leaves_other_threads_and_disabled_functions_alone():
    def elsewhere(x, results):
        results.append(x.exp())

    def f(x):
        results = []
        thread = threading.Thread(target=elsewhere, args=(x, results))
        thread.start()
        thread.join()
        lab.disable(lambda: elsewhere(x, results))()
        return results[0] + results[1]

    fast = compiled(f)
    assert same(fast(ramp(2)), ramp(2).exp() * 2) is None
    assert ["exp" in segment.fx.code for segment in graphs(fast)] == [False]


def test_without_the_hook_the_rest_works_and_says_what_is_lost(monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILER_LAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(hook, "load", hook.load.__wrapped__)
    fast = agrees(lambda x: (Lazy(x) + 1) * 2, ramp(2), breaks=1)
    assert "C compiler" in hook.unavailable_reason()
    assert "are not captured" in history_of(fast).notes[0]


@pytest.mark.parametrize(("sign", "offset"), [(1, 2), (-1, 3)])
def test_a_resumed_graph_comes_only_from_the_branch_that_ran(sign, offset):
    def step(x):
        if x.sum() > 0:
            return x.sin()
        return x.cos()

    resumed = lab.explain(step, backend="eager")(torch.ones(3) * sign).graphs[-1].fx
    assert {node.meta["origin"].stack[-1].line for node in resumed.graph.nodes} == {
        step.__code__.co_firstlineno + offset
    }
