"""Programs that can tell when their Python runs, in the format of `tests/programs/cases.py`."""

import contextlib
import functools
import importlib
import io
import itertools
import logging
import math
import sys
import tempfile
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.optim.optimizer import _use_grad_for_differentiable

import compiler_lab as lab
from tests.programs.cases import outcome, ramp, registrar

CASES = {}
case = registrar(CASES)

# What a backward reads.

GAIN = 1.0


def function_with(backward, forward=lambda ctx, x, *rest: x * 1):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods)


def gradients_while(change, fn):
    """`change` is called before each forward, and again before its backward."""
    seen = []
    for turn in range(3):
        x = ramp(4).requires_grad_()
        change(turn + 2.0)
        out = fn(x)
        change(turn + 10.0)
        out.sum().backward()
        seen.append((out, x.grad))
    return seen


@case
def backward_reads_a_global(compile):
    custom = function_with(lambda ctx, g: g * GAIN)
    return gradients_while(lambda v: globals().update(GAIN=v), compile(lambda x: custom.apply(x.sin()) * 2))


@case
def backward_reads_its_class(compile):
    custom = function_with(lambda ctx, g: g * custom.gain, lambda ctx, x: x * custom.gain)
    return gradients_while(lambda v: setattr(custom, "gain", v), compile(lambda x: custom.apply(x) * 2))


@case
def backward_reads_a_cell_through_a_helper(compile):
    gain = 1.0

    def change(value):
        nonlocal gain
        gain = value

    def scaled(g):
        return g * gain

    custom = function_with(lambda ctx, g: scaled(g))
    return gradients_while(change, compile(lambda x: custom.apply(x) * 2))


@case
def backward_reads_an_attribute_that_comes_and_goes(compile):
    def backward(ctx, g):
        return g * getattr(backward, "gain", 1.0)

    custom = function_with(backward)
    fn = compile(lambda x: custom.apply(x) * 2)
    return gradients_while(lambda v: vars(backward).update(gain=v) if v >= 10 else vars(backward).clear(), fn)


@case
def backward_calls_a_function_that_is_swapped(compile):
    custom = function_with(lambda ctx, g: custom.rule(g))
    fn = compile(lambda x: custom.apply(x) * 2)
    return gradients_while(lambda v: setattr(custom, "rule", torch.sin if v < 10 else torch.cos), fn)


def keep_settings(ctx, x, settings):
    ctx.settings = settings
    return x * 1


@case
def backward_reads_a_list_that_it_was_given(compile):
    custom, settings = function_with(lambda ctx, g: (g * ctx.settings[0], None), keep_settings), [1.0]
    return gradients_while(lambda v: settings.__setitem__(0, v), compile(lambda x: custom.apply(x, settings) * 2))


@case
def backward_reads_a_dictionary_that_the_forward_goes_on_to_change(compile):
    custom = function_with(lambda ctx, g: (g * ctx.settings["gain"], None), keep_settings)

    def fn(x):
        settings = {"gain": 1.0}
        y = custom.apply(x, settings)
        settings["gain"] = 5.0
        return y * 2

    return gradients_while(lambda v: None, compile(fn))


@case
def backward_reads_a_tensor_kept_on_its_context(compile):
    custom, gain = function_with(lambda ctx, g: (g * ctx.settings, None), keep_settings), torch.ones(())
    return gradients_while(gain.fill_, compile(lambda x: custom.apply(x, gain) * 2))


@case
def backward_reads_a_default_argument(compile):
    settings = SimpleNamespace(gain=1.0)
    custom = function_with(lambda ctx, g, settings=settings: g * settings.gain)
    return gradients_while(lambda v: setattr(settings, "gain", v), compile(lambda x: custom.apply(x) * 2))


@case
def backward_imports_a_setting(compile):
    def backward(ctx, g):
        from tests.capture.timing_programs import GAIN

        return g * GAIN

    custom, home = function_with(backward), importlib.import_module("tests.capture.timing_programs")
    return gradients_while(lambda v: setattr(home, "GAIN", v), compile(lambda x: custom.apply(x) * 2))


@case
def backward_reads_a_cache(compile):
    @functools.cache
    def gain():
        return GAIN

    custom = function_with(lambda ctx, g: g * gain())
    fn = compile(lambda x: custom.apply(x) * 2)
    return gradients_while(lambda v: (globals().update(GAIN=v), gain.cache_clear()), fn)


@case
def backward_reads_through_what_its_context_holds(compile):
    gains = [1.0]
    by_a_method = function_with(
        lambda ctx, g: g * ctx.settings(0), lambda ctx, x: keep_settings(ctx, x, gains.__getitem__)
    )
    in_a_list = function_with(lambda ctx, g: g * sum(*ctx.settings), lambda ctx, x: keep_settings(ctx, x, [gains]))
    fn = compile(lambda x: by_a_method.apply(x) * 2 + in_a_list.apply(x))
    return gradients_while(lambda v: gains.__setitem__(0, v), fn)


@case
def backward_counts_on_its_context(compile):
    def backward(ctx, g):
        ctx.settings += 1
        return g * ctx.settings

    custom, x = function_with(backward, lambda ctx, x: keep_settings(ctx, x, 0)), ramp(2).requires_grad_()
    y = compile(lambda x: custom.apply(x) * 2)(x).sum()
    return [torch.autograd.grad(y, x, retain_graph=True) for _ in range(3)]


@case
def forward_reads_a_setting(compile):
    settings = {}
    custom = function_with(lambda ctx, g: g, lambda ctx, x: x * settings["gain"])
    return gradients_while(lambda v: settings.update(gain=v), compile(lambda x: custom.apply(x) * 2))


@case
def forward_reads_a_tensor_that_it_is_not_given(compile):
    held = {}
    custom = function_with(lambda ctx, g: g, lambda ctx, x: x * held["gain"])
    return gradients_while(lambda v: held.update(gain=torch.tensor(v)), compile(lambda x: custom.apply(x) * 2))


@case
def function_is_given_a_schedule(compile):
    custom = function_with(lambda ctx, g: (g * -ctx.settings, None), keep_settings)
    fn, x = compile(lambda x, rate: custom.apply(x, rate) * 2), ramp(2).requires_grad_()
    return [torch.autograd.grad(fn(x, n / 12).sum(), x) for n in range(12)]


@case
def backward_draws(compile):
    custom = function_with(lambda ctx, g: g + torch.randn_like(g))
    return gradients_while(lambda v: torch.manual_seed(int(v)), compile(lambda x: custom.apply(x) * 2))


@case
def backward_raises_only_when_it_runs(compile):
    def backward(ctx, g):
        raise NotImplementedError

    def fn(x):
        try:
            return custom.apply(x) * 2
        except NotImplementedError:
            return x * 100

    custom = function_with(backward)
    out = compile(fn)(ramp(2).requires_grad_())
    return out, outcome(out.sum().backward)


@case
def setup_context_runs_without_gradients_too(compile):
    log = []

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(x, scale=3.0):
            return x * scale

        @staticmethod
        def setup_context(ctx, inputs, output):
            log.append(len(inputs))

    return compile(lambda x: Logged.apply(x) + 1)(ramp(2)), log


@torch.library.custom_op("timing::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


scaled.register_fake(torch.empty_like)
scaled.register_autograd(lambda ctx, g: g * GAIN)


@case
def registered_backward_reads_a_global(compile):
    return gradients_while(lambda v: globals().update(GAIN=v), compile(lambda x: scaled(x.sin()) * 2))


@case
def hooks_read_a_setting(compile):
    settings, layer = {}, nn.Linear(4, 4)
    layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * settings["gain"],))

    def fn(x):
        y = layer(x.sin())
        y.register_hook(lambda g: g * settings["gain"] + torch.rand(()))
        return y * 2

    return gradients_while(lambda v: settings.update(gain=v), compile(fn))


# Caches and imports.


@case
def cache_after_a_write_to_a_tensor(compile):
    weight = torch.ones(2)
    total = functools.cache(lambda: weight.sum())
    fn = compile(lambda x: (weight.mul_(3), x * total())[1])
    return [fn(ramp(2)) for _ in range(3)]


@case
def cache_that_is_cleared_between_calls(compile):
    settings = {"base": 1.0}
    table = functools.lru_cache(4)(lambda n: torch.arange(n) * settings["base"])

    def fn(x):
        settings["base"] *= 2
        return x * table(n=3)

    fn, seen = compile(fn), []
    for turn in range(5):
        seen.append(fn(ramp(3)))
        if turn % 2:
            table.cache_clear()
    return seen


@case
def cached_function_writes_what_was_read_before(compile):
    calls = []
    once = functools.cache(lambda: calls.append(1))

    def fn(x):
        before = len(calls)
        once()
        return x * before + 10 * len(calls)

    fn = compile(fn)
    return [fn(ramp(2)) for _ in range(3)]


@case
def cached_function_draws(compile):
    noise = functools.cache(lambda: torch.rand(2))
    fn = compile(lambda x: torch.rand(2) * 10 + noise() + x)
    return [fn(ramp(2)) for _ in range(3)]


@case
def cached_function_under_no_grad(compile):
    weight = torch.ones(2, requires_grad=True)
    doubled = functools.cache(lambda: weight * 2)
    fn = compile(lambda x: x * torch.no_grad()(doubled)())
    return fn(ramp(2)), doubled.cache_clear(), fn(ramp(2))


@case
def cached_function_behind_a_graph_that_fails(compile):
    settings, seen = {"base": 1}, []
    for maxsize, make in itertools.product((None, 4), (lambda n: n * settings["base"], torch.arange, print)):
        cached = functools.lru_cache(maxsize)(lambda n, make=make: make(n + settings["base"]))
        fn = compile(lambda x, index, cached=cached: (x[index] * 2, cached(2), cached(2), settings.update(base=7)))
        for index in (9, 1, 9, 0):
            settings["base"] += index
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                seen += [outcome(lambda: fn(ramp(3), torch.tensor([index]))), tuple(cached.cache_info())]  # noqa: B023
            seen.append(printed.getvalue())
    return seen


@case
def statistics_and_eviction(compile):
    seen = []
    for maxsize, typed in itertools.product((None, 0, 2, 8), (False, True)):
        root = functools.lru_cache(maxsize, typed)(lambda n, power=0.5: n**power)
        fn = compile(lambda x, root=root: x * root(4) + root(9.0) * root(4) + root(2, power=2))
        seen += [(fn(ramp(2)), tuple(root.cache_info())) for _ in range(3)]
    return seen


@contextlib.contextmanager
def module_on_disk(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "made_by_a_test.py").write_text(source)
        importlib.invalidate_caches()
        try:
            yield folder
        finally:
            sys.modules.pop("made_by_a_test", None)
            sys.path[:] = [entry for entry in sys.path if entry != folder]


@case
def import_after_a_write(compile):
    def fn(x, folder):
        global GAIN
        GAIN = 7.0
        sys.path.append(folder)
        from made_by_a_test import SCALE

        return x * SCALE

    fn, seen = compile(fn), []
    for factor in (2, 3):
        globals()["GAIN"] = 1.0
        with module_on_disk(f"import sys\nSCALE = {factor} * sys.modules[{__name__!r}].GAIN") as folder:
            seen += [fn(ramp(2), folder) for _ in range(2)]
    return seen


@case
def import_writes_what_was_read_before(compile):
    def fn(x):
        before = GAIN
        importlib.import_module("made_by_a_test")
        return x * before + GAIN

    globals()["GAIN"] = 1.0
    with module_on_disk(f"import sys\nsys.modules[{__name__!r}].GAIN = 50.0") as folder:
        sys.path.append(folder)
        return compile(fn)(ramp(2))


@case
def implementation_registered_between_two_calls(compile):
    factor = functools.singledispatch(lambda value: 1)

    def fn(x):
        before = factor(1)
        factor.register(int, lambda value: 5)
        return x * before + factor(1)

    return compile(fn)(ramp(2))


@case
def level_of_a_logger_after_a_write(compile):
    logger = logging.Logger("timing", logging.ERROR)

    def fn(x):
        logger.level = logging.DEBUG
        return x + logger.isEnabledFor(logging.INFO)

    return compile(fn)(ramp(2))


# Clean-up.


def scaled_steps(state, name="scale"):
    state[name] *= 100
    try:
        yield 1
        yield 2
    finally:
        state[name] /= 50
        state["order"].append(name)


def by_break(state, pause):
    for _ in scaled_steps(state):
        pause()
        break


def by_return(state, pause):
    for step in enumerate(scaled_steps(state)):
        pause()
        return step


def by_exception(state, pause):
    try:
        for _ in scaled_steps(state):
            pause()
            raise KeyError
    except KeyError:
        state["order"].append(state["scale"])


def by_an_exception_from_c(state, pause):
    try:
        for _ in scaled_steps(state):
            pause()
            Path("/no/such/file").read_text()
    except OSError:
        state["order"].append(state["scale"])


def with_the_traceback_that_keeps_it(state, pause):
    def fails():
        steps = scaled_steps(state)
        next(steps)
        raise KeyError

    try:
        fails()
    except KeyError:
        state["order"].append(state["scale"])
    pause()


def by_deletion(state, pause):
    steps = other = scaled_steps(state)
    next(steps)
    pause()
    del steps
    state["order"].append(state["scale"])
    del other
    state["order"].append(state["scale"])


def by_rebinding(state, pause):
    for _ in range(2):
        steps = scaled_steps(state)
        state["order"].append(state["scale"])
        next(steps)
        pause()


def from_a_container(state, pause):
    state["held"] = [scaled_steps(state)]
    next(state["held"][0])
    pause()
    state["held"].pop()
    state["order"].append(state["scale"])


def from_an_outside_object(state, pause):
    state["held"] = scaled_steps(state)
    next(state["held"])
    pause()
    state["held"] = None
    state["order"].append(state["scale"])


def by_a_builtin(state, pause):
    state["order"] += [next(scaled_steps(state)), any(scaled_steps(state)), state["scale"]]
    pause()
    state["order"] += [*zip([0], scaled_steps(state), scaled_steps(state, "other"), strict=False), state["scale"]]


def through_another_generator(state, pause):
    def outer():
        try:
            yield from scaled_steps(state)
        finally:
            state["order"].append("outer")

    for _ in (step * 2 for step in outer()):
        pause()
        break


def that_fails(state, pause):
    def steps():
        try:
            yield 1
        finally:
            state["scale"] = 5
            yield 2

    with contextlib.redirect_stderr(None), contextlib.ExitStack() as stack:
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = id
        next(steps())
        pause()


def of_an_object(state, pause):
    class Scaled:
        def __del__(self):
            state["scale"] = 3

    held = Scaled()
    pause()
    del held
    state["order"].append(state["scale"])


def of_a_finalizer(state, pause):
    held = logging.Filter()
    weakref.finalize(held, state.update, scale=4)
    pause()
    held = None
    state["order"].append(state["scale"])


def _cleans_up(leave, name, pause):
    def program(compile):
        def fn(x, state):
            x = x * state["scale"]
            leave(state, pause)
            return x + state["scale"]

        fast, states = compile(fn), [{"scale": 1.0, "other": 1.0, "order": []} for _ in range(2)]
        return [(fast(ramp(2), state), state["order"]) for state in states]

    program.__name__ = f"clean_up_{leave.__name__}_{name}"
    case(program)


LEAVINGS = [by_break, by_return, by_exception, with_the_traceback_that_keeps_it, by_deletion, by_rebinding]
LEAVINGS += [from_a_container, from_an_outside_object, by_a_builtin, through_another_generator]
for _leave in (*LEAVINGS, by_an_exception_from_c, that_fails, of_an_object, of_a_finalizer):
    _cleans_up(_leave, "in_one_piece", lambda: None)
    _cleans_up(_leave, "after_a_break", lab.graph_break)
    _cleans_up(_leave, "run_eagerly", lambda: locals())


@case
def attribute_that_holds_a_generator_only_in_later_calls(compile):
    def fn(x, state):
        state["held"] = None
        return x * state["scale"]

    fn, seen = compile(fn), []
    for is_running in (False, True, True):
        state = {"scale": 1.0, "order": []}
        state["held"] = scaled_steps(state) if is_running else None
        seen.append((is_running and next(state["held"]), fn(ramp(2), state)))
    return seen


@case
def abandoned_generator_restores_the_grad_mode(compile):
    def frozen(layers):
        with torch.no_grad():
            yield from layers

    def fn(x):
        for layer in frozen([torch.sin, torch.cos]):
            y = layer(x)
            break
        return y, x * 2

    return compile(fn)(ramp(2).requires_grad_())


# Tracebacks, and callers' variables.


def lines_of(error):
    return [(entry.name, entry.lineno, entry.line) for entry in traceback.extract_tb(error.__traceback__)]


def raises_below(depth, how):
    try:
        return raises_below(depth - 1, how) if depth else how()
    finally:
        depth += 1


def raises_again():
    try:
        {}["key"]
    except KeyError as error:
        try:
            raise
        except KeyError:
            raise error from None


@case
def tracebacks_have_every_frame(compile):
    def fn(x, how, log):
        try:
            raises_below(2, how)
        except Exception as error:
            log.append(error)
            entry = sys.exc_info()[2]
            return x * entry.tb_lineno + entry.tb_next.tb_lineno, entry.tb_next.tb_frame.f_code.co_name

    fn, log = compile(fn), []
    results = [fn(ramp(2), how, log) for how in (raises_again, lambda: 1 / 0, lambda: math.sqrt(-1)) * 2]
    return results, [lines_of(error) for error in log]


@case
def traceback_through_a_break(compile):
    def fn(x, log):
        x = x + 1
        try:
            raises_below(1, lambda: torch.ones(2).view(3))
        except RuntimeError as error:
            log.append([entry[:2] for entry in lines_of(error)])
        return x * 2

    return compile(fn)(ramp(2), log := []), log


def variables_of(error):
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name in ("fn", "inner")]
    return [{k: v for k, v in frame.f_locals.items() if k in ("unused", "shared", "y", "sizes")} for frame in frames]


@case
def tracebacks_have_variables(compile):
    def inner(y, how):
        unused, sizes, shared = y.sin(), [3, y.shape[0]], 5  # noqa: F841
        return (lambda: shared)() + (1 / 0 if how == "python" else y @ torch.ones(7))

    def fn(x, how, log):
        y = x * 2
        try:
            return inner(y + 1, how)
        except Exception as error:
            if log is None:
                raise
            log += [error, error.__traceback__.tb_next.tb_frame.f_locals["sizes"] if log else None]
        return y

    fn, seen = compile(fn), []
    for how, log, scale in itertools.product(("python", "shapes"), ([], [0]), (1, 2)):
        log = list(log)
        seen += [fn(ramp(2) * scale, how, log), variables_of(log[-2]), log[-1]]
    for how in ("python", "shapes"):
        try:
            compile(inner)(ramp(2), how)
        except Exception as error:
            seen.append(variables_of(error))
    return seen


@case
def context_manager_is_given_a_traceback(compile):
    class Catches:
        def __enter__(self):
            return self

        def __exit__(self, kind, error, entry):
            self.line = entry and entry.tb_lineno
            return True

    def fn(x):
        with Catches() as caught:
            raise ValueError
        return x * caught.line

    return compile(fn)(ramp(2))


def evaluated_in_the_caller(formula):
    return eval(formula, None, sys._getframe(1).f_locals)


@case
def helper_reads_its_callers_variables(compile):
    def fn(x):
        doubled, factors = x * 2, [3, 4]  # noqa: F841
        lab.graph_break()
        return evaluated_in_the_caller("doubled * factors[1]") + 1

    return compile(fn)(ramp(2))


@case
def library_reads_its_callers_variables(compile):
    import numpy as np

    def fn(x):
        top, bottom = np.matrix([[1.0]]), np.matrix([[2.0]])  # noqa: F841
        return x * float(np.bmat("top; bottom").sum())

    return compile(fn)(ramp(2))


# Optimizers.


def trained_by(make_optimizer, compile, closure=False):
    model, log = nn.Linear(3, 2), []
    optimizer = make_optimizer(model.parameters(), log)

    def loss_and_gradients():
        optimizer.zero_grad()
        loss = model(ramp(2, 3)).square().mean()
        loss.backward()
        return loss

    step = compile(lambda: optimizer.step(loss_and_gradients) if closure else (loss_and_gradients(), optimizer.step()))
    return [step() for _ in range(3)], list(model.parameters()), log


@case
def own_step_around_the_inherited_one(compile):
    class Clipped(torch.optim.Adam):
        @_use_grad_for_differentiable
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                p.grad.clamp_(-0.5, 0.5)
            super().step()
            for p in self.param_groups[0]["params"]:
                p.mul_(0.9)

    return trained_by(lambda params, log: Clipped(params, 0.1), compile)


@case
def optimizers_that_choose_their_own_parameters(compile):
    def only_the_first(base):
        class First(base):
            def _init_group(self, group, *lists):
                return super()._init_group({**group, "params": group["params"][:1]}, *lists)

        return lambda params, log: First(params, 0.01)

    return [trained_by(only_the_first(base), compile) for base in (torch.optim.SGD, torch.optim.AdamW)]


@case
def optimizer_that_borrows_a_step(compile):
    class Borrower(torch.optim.RMSprop, torch.optim.SGD):
        def __init__(self, params):
            defaults = torch.optim.RMSprop([torch.ones(1)], 0.01).defaults
            torch.optim.Optimizer.__init__(self, params, torch.optim.SGD([torch.ones(1)]).defaults | defaults)

    return trained_by(lambda params, log: Borrower(params), compile)


@case
def hooks_of_an_optimizer(compile):
    def with_hooks(params, log):
        optimizer = torch.optim.SGD(params, 0.01, momentum=0.9)
        group = optimizer.param_groups[0]
        optimizer.register_step_pre_hook(lambda optimizer, args, kwargs: group.update(lr=group["lr"] / 2))
        optimizer.register_step_post_hook(lambda optimizer, args, kwargs: log.append(group["params"][1].clone()))
        return optimizer

    return [trained_by(with_hooks, compile, closure) for closure in (False, True)]


@case
def optimizer_with_rates_in_tensors(compile):
    def make(params, log):
        return torch.optim.Adam(params, torch.tensor(0.1), (torch.tensor(0.5), torch.tensor(0.9)), foreach=False)

    return trained_by(make, compile)


@case
def nested_regions_with_gradients(compile):
    @torch.compiler.nested_compile_region
    def block(x, *, scale):
        return x.sin() * scale

    x = ramp(3).requires_grad_()
    return torch.autograd.grad(compile(lambda x: block(block(x, scale=2), scale=3).sum())(x), x)


@case
def step_whose_update_has_been_replaced(compile):
    def update(params, *lists, **settings):
        torch._foreach_add_(params, 1)

    with mock.patch.object(sys.modules["torch.optim.sgd"], "sgd", update):
        return trained_by(lambda params, log: torch.optim.SGD(params, 0.1), compile)
