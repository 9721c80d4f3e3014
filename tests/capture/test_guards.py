"""Whatever changes between calls is noticed, and what does not matter causes no recompile."""

import gc
import os
import weakref

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.api import compile_with, history_of
from compiler_lab.capture.guarding import guard_machine
from compiler_lab.capture.limits import RECOMPILE_LIMIT
from compiler_lab.options import Options
from tests.capture.support import compiled, graphs, ramp, reasons, recompiles
from tests.programs.cases import same


@pytest.fixture(autouse=True, params=["python", "machine"])
def executor(request, monkeypatch):
    """Every test runs with each of the two ways to check guards."""
    assert guard_machine.why_slow() is None
    if request.param == "python":
        monkeypatch.setattr(guard_machine, "load", lambda: "the guard machine is switched off.")


WORLD = """
import torch
class Base:
    scale = 2
    def method(self, x): return x + 1
class Config(Base):
    pass
class Slotted:
    __slots__ = ("value",)
def helper(x, gain=2): return x * gain
config, slotted, number, items, table, names, sizes = Config(), Slotted(), 1, [1, 2], {"a": 1}, {"p"}, (1, 2)
layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(1.0)).eval()
def f(x):
    y = helper(config.method(x)) * config.scale + number + sum(items) + table.get("b", 0) + len(names) + abs(sizes[0])
    return layers(y + getattr(slotted, "value", 0)), list(table), type(sizes[1]).__name__, torch.ones(1)
"""


@pytest.mark.parametrize(
    "change",
    [
        "number = 5",
        "number = 1.5",
        "Base.scale = 3",
        "Config.scale = 4",
        "config.scale = 5",
        "config.method = lambda x: -x",
        "Base.method = lambda self, x: x - 1",
        "config.__class__ = type('Other', (Base,), {'scale': 9})",
        "Config.__getattribute__ = lambda self, name: 7 if name == 'scale' else object.__getattribute__(self, name)",
        "slotted.value = 4",
        "helper.__defaults__ = (3,)",
        "helper.__code__ = (lambda x, gain: x - gain).__code__",
        "def helper(x): return x",
        "abs = lambda v: 100",
        "items.append(3)",
        "items[0] = 9",
        "table['b'] = 2",
        "table['c'] = table.pop('a')",
        "names.add('q')",
        "sizes = (1, 2.0)",
        "layers.train()",
        "layers.append(torch.nn.Tanh())",
        "layers[0] = torch.nn.Identity()",
        "layers[0].bias = None",
        "layers[0].weight.data.mul_(2)",
        "layers[0].weight.requires_grad_(False); layers[0].bias.requires_grad_(False)",
        "layers[0].__dict__ = vars(torch.nn.Linear(3, 3))",
        "layers[0]._parameters.update(weight=torch.nn.Parameter(torch.ones(3, 3)))",
        "vars(layers[1]).update(training=True)",
        "layers[0].forward = lambda x: x * 3",
        "layers[0].register_forward_pre_hook(lambda module, args: args[0] + 1)",
    ],
)
def test_a_change_is_noticed(change):
    world = {}
    exec(WORLD, world)
    fast = compiled(world["f"], fullgraph=True)
    before = [fast(ramp(3)) for _ in range(3)][-1]  # By then the machine skips what it has seen.
    exec(change, world)
    want = world["f"](ramp(3))
    assert same(before, want) is not None
    assert same(fast(ramp(3)), want) is None
    assert graphs(fast)


def test_changes_are_noticed_however_often_and_however_python_has_specialised_them():
    class Settings:
        def __init__(self):
            self.negate, self.double, self.spare = False, False, None

    def set_both(settings, n):
        settings.negate, settings.double = n % 2 == 0, n % 3 == 0

    def f(x, settings):
        return (-x if settings.negate else x) * (2 if settings.double else 1)

    fast, settings = compiled(f, fullgraph=True), Settings()
    for n in range(300):
        settings = Settings() if n % 50 == 49 else settings  # Its dictionary may lie where an earlier one did.
        set_both(settings, n // 2)
        assert fast(ramp(2), settings).tolist() == f(ramp(2), settings).tolist()
    assert len(graphs(fast)) == 4


@pytest.mark.parametrize(
    "change",
    [
        "holder.value = n",
        "del holder.value; holder.value = n",
        "setattr(holder, 'value', n)",
        "vars(holder)['value'] = n",
        "vars(holder).update(value=n)",
        "vars(holder).clear(); vars(holder).update({'value': n, 'other': 1})",
        "vars(holder).pop('value'); vars(holder).setdefault('value', n)",
        "holder.__dict__ |= {'value': n}",
        "holder.__dict__ = {'value': n, 'other': 1}",
        "global offset; offset = n",
    ],
)
@pytest.mark.parametrize("attributes", [0, 40])  # Python stores a few inside their object, and many apart from it.
def test_every_way_to_change_a_dictionary_is_noticed(change, attributes):
    world = {"offset": 0, "gain": 2}
    exec(
        "class Holder: pass\n"
        "def f(x, holder): return x * holder.value * holder.other * gain + offset\n"
        f"def change(holder, n): {change}",
        world,
    )
    fast, holder = compiled(world["f"], fullgraph=True, dynamic=False), world["Holder"]()
    for name in ("value", "other", *(f"spare{n}" for n in range(attributes))):
        setattr(holder, name, 1)
    for n in range(120):
        world["change"](holder, n % 3)
        assert [fast(ramp(2), holder).tolist() for _ in range(2)] == [world["f"](ramp(2), holder).tolist()] * 2
    assert sum(segment.calls for segment in graphs(fast)) == 240


def test_a_lazy_negation_is_noticed():
    fast = compiled(lambda x: x + 1)
    assert fast(ramp(2)).tolist() == [2, 3] and graphs(fast)
    assert fast(ramp(2)._neg_view()).tolist() == [0, -1] and graphs(fast)[0].calls == 1


def test_global_hooks_and_default_dtype_are_noticed():
    layer = nn.Tanh()
    fast = compiled(lambda x: (layer(x), torch.ones(1)))
    fast(ramp(2))
    handle = nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 0)
    torch.set_default_dtype(torch.float64)
    try:
        result, ones = fast(ramp(2).float())
    finally:
        handle.remove()
        torch.set_default_dtype(torch.float32)
    assert result.tolist() == [0, 0]
    assert ones.dtype is torch.float64
    assert len(graphs(fast)) == 2


def test_arguments_that_become_one_object_are_noticed():
    def f(x, y, first, second):
        first.append(1)
        return x + len(second) + (x is y)

    fast, x, shared = compiled(f), ramp(2), []
    assert fast(x, ramp(2), [], []).tolist() == [1, 2]
    assert fast(x, ramp(2), shared, shared).tolist() == [2, 3]
    assert fast(x, x, [], []).tolist() == [2, 3]
    assert len(graphs(fast)) == 3


def test_guards_and_recompiles_use_the_users_names():
    def f(x, model):
        return model(x)

    fast, model = compiled(f, dynamic=False), nn.Dropout()
    fast(ramp(8), model)
    assert {"x.shape[0] == 8", "model.training is True"} <= set(graphs(fast)[0].guards)
    fast(ramp(9), model)
    fast(ramp(9), model.eval())
    assert recompiles(fast) == [
        "x.shape[0] == 8 failed: it was 8 and is now 9",
        "model.training is True failed: it was True and is now False",
    ]


def test_guards_show_no_paths_and_no_environment(monkeypatch):
    fast = compiled(lambda x: nn.functional.relu(x) * len(os.environ["CAPTURE_TEST"]))
    for secret in ("hunter2", "swordfish"):
        monkeypatch.setenv("CAPTURE_TEST", secret)
        assert fast(ramp(1)).item() == len(secret)
    text = str([segment.guards for segment in graphs(fast)] + recompiles(fast))
    assert "CAPTURE_TEST" in text
    assert not any(word in text for word in ("hunter2", "swordfish", ".py"))


def test_numbers_that_keep_changing_become_inputs():
    class Counter:
        def __init__(self):
            self.steps = 0

    def f(x, counter, rate, name, log):
        counter.steps += 1
        log.append(f"{name}: {rate:.1f}")
        return x * counter.steps - x * rate

    fast, counter, log = compiled(f), Counter(), []
    for step in range(20):
        assert same(fast(ramp(2), counter, step / 2, f"s{step}", log), ramp(2) * (step + 1 - step / 2)) is None
    assert log == [f"s{step}: {step / 2:.1f}" for step in range(20)]
    assert len(graphs(fast)) == 2


def test_a_list_that_keeps_growing_does_not_keep_recompiling():
    def f(x, history):
        history.append(x * 2)
        return history[-1] + len(history)

    fast, history = compiled(f), []
    assert [fast(ramp(1), history).item() for _ in range(12)] == list(range(3, 15))
    assert len(graphs(fast)) == 2


def test_a_counter_that_is_known_to_vary_compiles_once():
    world = {"x": ramp(2)}
    exec("def body():\n global y\n y = x * i", world)
    fast = compile_with(world["body"], Options(backend="eager"), varying={"i"})
    for world["i"] in range(5):
        fast()
        assert same(world["y"], ramp(2) * world["i"]) is None
    assert len(graphs(fast)) == 1


def test_another_instance_or_closure_of_the_same_kind_needs_no_recompile():
    fast = compiled(lambda x, model, activation: activation(model(x)))
    for _ in range(3):
        model, offset = nn.Linear(2, 2), torch.randn(2)
        assert same(fast(ramp(2), model, lambda v: v + offset), model(ramp(2)) + offset) is None  # noqa: B023
    assert len(graphs(fast)) == 1


def test_past_the_limit_it_warns_once_and_runs_eagerly():
    fast = compiled(lambda x, n: [x + i for i in range(n)])
    with pytest.warns(UserWarning, match=r"limit of 8 compiles.*n == 8") as caught:
        lengths = [len(fast(ramp(2), n)) for n in range(1, 14)]
    assert lengths == list(range(1, 14))
    assert len(caught) == 1
    assert len(graphs(fast)) == RECOMPILE_LIMIT


@pytest.mark.filterwarnings("error")
def test_redefinitions_do_not_count_towards_the_limit():
    world = {}
    exec("def f(x): return helper(x) + Shift().by", world)
    fast = compiled(world["f"])
    for n in range(2 * RECOMPILE_LIMIT):
        exec(f"def helper(x): return x * {n}" if n % 2 else f"class Shift: by = {n}\ndef helper(x): return x", world)
        assert same(fast(ramp(2)), world["f"](ramp(2))) is None
    assert [segment.calls for segment in graphs(fast)] == [1]  # Only the latest is kept.


def test_compiled_code_keeps_nothing_alive():
    def f(model, x):
        y = model(x)
        return y + 1 if y.sum() > 0 else y - 1

    fast, model, x = compiled(f), nn.Sequential(nn.Linear(2, 2)), ramp(2)
    watched = [weakref.ref(each) for each in (model, model[0].weight, x)]
    gc.disable()
    try:
        fast(model, x)
        del model, x
        assert [each() for each in watched] == [None] * 3
    finally:
        gc.enable()
    assert len(graphs(fast)) == 2


def test_a_size_becomes_symbolic_when_it_changes():
    fast = compiled(lambda x: (x.view(x.shape[0] * 2, -1).softmax(1) / x.shape[0] ** 0.5, x.shape[0] // 2))
    for rows in (3, 4, 5, 9, 17, 6):
        x = ramp(rows, 4)
        assert same(fast(x), (x.view(rows * 2, -1).softmax(1) / rows**0.5, rows // 2)) is None
    assert len(graphs(fast)) <= 3
    assert "x.shape[1] == 4" in graphs(fast)[-1].guards


def test_a_branch_on_a_symbolic_size_is_guarded():
    fast = compiled(lambda x: x + 1 if len(x) > 4 else x - 1, dynamic=True)
    assert [fast(ramp(n))[0].item() for n in (3, 4, 5, 9)] == [0, 0, 2, 2]
    assert recompiles(fast) == ["4 >= x.shape[0] failed: x.shape[0] was 3 and is now 5"]


def test_mark_dynamic():
    fast, forced = compiled(lambda x: x * 2), compiled(lambda x: x + torch.ones(3))
    x = ramp(3)
    lab.mark_dynamic(x, -1)
    fast(x), fast(ramp(7)), forced(x)
    assert len(graphs(fast)) == 1
    assert "x.shape[0] is marked as dynamic, but this line forces it to be 3" in history_of(forced).notes[0]
    with pytest.raises(IndexError, match="dimension 1"):
        lab.mark_dynamic(x, 1)
    assert reasons(fast) == []


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x.double(),
        lambda x: x.t(),
        lambda x: x[:2],
        lambda x: x[None],
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
        lambda x: x.clone().requires_grad_(),
        torch._neg_view,
    ],
)
def test_each_property_of_a_tensor_is_guarded(other):
    fast, x = compiled(lambda x: x * 2), ramp(3, 3)
    fast(x), fast(x + 1)
    assert not recompiles(fast)
    fast(other(x))
    assert len(recompiles(fast)) == 1 and graphs(fast)[0].calls == 2


def test_the_report_says_when_guards_are_checked_in_python():
    fast = compiled(lambda x: x + 1)
    fast(ramp(2))
    noted = [note for note in history_of(fast).notes if "checked in Python" in note and "switched off" in note]
    assert len(noted) == (guard_machine.why_slow() is not None)
