"""PyTorch's ambient state: grad mode, inference mode, autocast, and whatever else changes what operators do.

While capture runs, a change of state is really made, so that proxies behave as tensors would. The graph gets
a node for it before its next operation, and ends in the state that it began in. What the segment leaves
changed, as when it breaks inside `with torch.no_grad()`, is an effect.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd import forward_ad

from compiler_lab import internals
from compiler_lab.capture.guarding.guards import EQUALS, IS
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.interpreting.outside import Effect

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[tuple[bool, Any]] = []


_entered = _Entered()


def inference_modes() -> tuple[bool, ...]:
    """The `torch.inference_mode` blocks that captured code has entered and not yet left, outermost first."""
    return tuple(mode for mode, _ in _entered.contexts)


def set_inference_modes(modes: tuple[bool, ...]) -> None:
    contexts = _entered.contexts
    while inference_modes() != modes[: len(contexts)]:
        contexts.pop()[1].__exit__(None, None, None)
    for mode in modes[len(contexts) :]:
        contexts.append((mode, internals.InferenceMode(mode)))
        contexts[-1][1].__enter__()


def autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def set_autocast_nesting(depth: int) -> None:
    change = depth - autocast_nesting()
    for _ in range(abs(change)):
        torch.autocast_increment_nesting() if change > 0 else torch.autocast_decrement_nesting()


class Setting(NamedTuple):
    get: Callable[..., Any]
    set: Callable[..., None]
    args: tuple[Any, ...] = ()


INFERENCE = Setting(inference_modes, set_inference_modes)
GRAD = Setting(torch.is_grad_enabled, internals.set_grad_enabled)
AUTOCAST_CACHE = Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
AUTOCAST_NESTING = Setting(autocast_nesting, set_autocast_nesting)
ATTENTION_KERNELS = [Setting(*switch) for switch in internals.attention_switches]
ATTENTION_KERNELS += [
    Setting(internals.get_math_sdp_allow_fp16_bf16_reduction, internals.set_math_sdp_allow_fp16_bf16_reduction),
]


def attention_order() -> tuple[int, ...]:
    return tuple(internals.get_sdp_priority_order())


ATTENTION_ORDER = Setting(attention_order, internals.set_sdp_priority_order)
AUTOCAST_DEVICES = ("cpu", "cuda")

State = dict[Setting, Any]


def autocast_enabled(device: str) -> Setting:
    return Setting(torch.is_autocast_enabled, torch.set_autocast_enabled, (device,))


def autocast_dtype(device: str) -> Setting:
    return Setting(torch.get_autocast_dtype, torch.set_autocast_dtype, (device,))


def changes(before: State, after: State) -> list[Effect]:
    """The calls that lead from one state to another. Inference mode resets the others, so it goes first."""
    resets = before.get(INFERENCE) != after.get(INFERENCE)
    changed = [s for s in after if (resets and s != AUTOCAST_NESTING) or before[s] != after[s]]
    return [Effect(s.set, (*s.args, after[s])) for s in sorted(changed, key=lambda setting: setting != INFERENCE)]


def apply(state: State) -> None:
    for effect in changes({setting: setting.get(*setting.args) for setting in state}, state):
        effect.function(*effect.args)


def active_modes() -> tuple[Any, ...]:
    """The modes that intercept operators: a device for each `torch.device` context, and a name for any other."""
    modes = [internals.get_function_stack_at(i) for i in range(internals.len_torch_function_stack())]
    modes += [internals.get_dispatch_stack_at(i) for i in range(internals.len_torch_dispatch_stack())]
    return tuple(m.device if type(m).__module__ == "torch.utils._device" else type(m).__name__ for m in modes)


# Looked up once, since the guards of every call ask them.
_function_modes, _dispatch_modes = internals.len_torch_function_stack, internals.len_torch_dispatch_stack
_is_transformed, _is_tracing = internals.are_functorch_transforms_active, internals.is_tracing


def obstacle() -> str | None:
    """What is watching or transforming operators in a way that a graph would hide from it, if anything is."""
    if _function_modes() or _dispatch_modes():
        for mode in active_modes():
            if isinstance(mode, str):
                return f"the mode {mode}"
    if _is_transformed():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return "torch.jit.trace" if _is_tracing() else None


class Ambient:
    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.entry: State = {}  # Of the settings that capture has looked at.
        self.now: State = {}
        self._in_graph: State = {}
        self._guarded = False

    def get(self, setting: Setting) -> Any:
        if setting not in self.entry:
            value = self.entry[setting] = self.now[setting] = self._in_graph[setting] = setting.get(*setting.args)
            self._guard(setting.get, *setting.args, value=value)
        return self.now[setting]

    def set(self, setting: Setting, value: Any) -> None:
        self.guard_operators()
        self.get(setting)
        self.vm.native(setting.set, *setting.args, value)
        self.now = {known: known.get(*known.args) for known in self.now}

    def _guard(self, function: Any, *args: Any, value: Any) -> None:
        source = Source.call(function, *args)
        source.label = f"torch.{source.label}" if hasattr(torch, function.__name__) else source.label
        self.vm.guards.add(IS if type(value) is bool or value is None else EQUALS, source, value)

    def guard_operators(self) -> None:
        """Guard all that tensor operations depend on. This comes before any change that capture makes."""
        if self._guarded:
            return
        self._guarded = True
        self.get(GRAD)
        questions = [torch.is_inference_mode_enabled, torch.get_default_dtype, internals.get_deterministic_algorithms]
        questions += [internals.is_any_autocast_enabled]
        questions += [active_modes] if active_modes() else [internals.len_torch_function_stack]
        for question in (obstacle, *questions):
            self._guard(question, value=question())
        for device in AUTOCAST_DEVICES if internals.is_any_autocast_enabled() else ():
            self.get(autocast_enabled(device))
            self.get(autocast_dtype(device))

    def before_operator(self) -> None:
        self.guard_operators()
        if self._in_graph != self.now and not self.vm.graph.is_muted:
            self._move_graph_to(self.now)

    def _move_graph_to(self, state: State) -> None:
        for effect in changes(self._in_graph, state):
            if effect.function is not set_autocast_nesting:  # It only says when to clear the cache.
                self.vm.graph.add(effect.function, effect.args, {})
        self._in_graph = dict(state)

    def finish(self) -> None:
        """End the graph in the state that it began in, and log what the segment leaves changed."""
        self._move_graph_to(self.entry)
        self.vm.outside.effects += changes(self.entry, self.now)

    def restore(self) -> None:
        apply(self.entry)
        if internals.is_any_autocast_enabled() or AUTOCAST_NESTING in self.entry:
            torch.clear_autocast_cache()  # It holds proxies.
