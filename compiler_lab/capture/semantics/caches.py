"""Functions under `functools.lru_cache`. The program gets the very object that the cache holds, and guards watch it."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture import hook
from compiler_lab.capture.breaks import Unsupported, is_library
from compiler_lab.capture.guarding.sources import Source, spell
from compiler_lab.capture.interpreting.outside import Effect, Outside
from compiler_lab.capture.interpreting.values import MISSING, SYMBOLIC, UNHANDLED, Raised, Varying, is_constant
from compiler_lab.capture.recording.sizes import settled
from compiler_lab.capture.semantics import data
from compiler_lab.capture.semantics.backward_reads import Changeable, watching
from compiler_lab.capture.semantics.once import in_its_turn, may_enter_a_library
from compiler_lab.capture.semantics.registry import calls
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.symbolic import size_of

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

Args = tuple[Any, ...]


class _Promised(threading.local):
    def __init__(self) -> None:
        self.results: dict[Any, dict[Any, Any]] = {}  # By cached function, and by the key of its cache.


_promised = _Promised()
_called_early: weakref.WeakKeyDictionary[Any, Counter[int]] = weakref.WeakKeyDictionary()


@calls(functools._lru_cache_wrapper)
def _call_cached(vm: Interpreter, cached: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """The cache hears of the call after the graph."""
    if changing := _numbers_that_change(vm, (*args, *kwargs.values())):
        if (result := _inlined(vm, cached, args, kwargs)) is not UNHANDLED:
            return result
        if vm.sizes.keeps_changing(*changing):
            raise vm.between_graphs(
                getattr(cached, "__name__", "A function"), "it is cached, and its argument keeps changing"
            )
    values = [data.plain(vm, arg) if data.is_plain(vm, arg) else arg for arg in (*args, *kwargs.values())]
    if not all(
        is_constant(value) or (vm.outside.record(value) and vm.type_of(value) is type(value)) for value in values
    ):
        raise Unsupported("This calls a cached function with an argument that is new in every call.")
    keywords = tuple(kwargs)
    question = (cached, cached.cache_parameters()["typed"], keywords, *values)
    promise = _work_ahead(vm, cached, keywords, values) if vm.native(held_by, *question) is MISSING else None
    label = f"the cache of {getattr(cached, '__name__', 'a function')}({', '.join(map(spell, values))})"
    if (result := vm.outside.query(held_by, *question, label=label)) is MISSING:
        raise in_its_turn()
    if promise:
        own = [Effect(consult_caches, tuple(vm.outside.cache_hits)), Effect(promise, (result, keywords, *values))]
        vm.outside.first_calls.append((list(vm.outside.effects), own))
        vm.outside.before_graph.append(Effect(forget_promises, ()))
        vm.outside.cache_hits.clear()
    else:
        vm.outside.cache_hits.append((cached, keywords, *values))
    return result


def _numbers_that_change(vm: Interpreter, value: Any) -> list[Any]:
    if type(value) in (tuple, torch.Size):
        return [number for item in value for number in _numbers_that_change(vm, item)]
    is_free = type(value) in SYMBOLIC and vm.type_of(value) is not str and not vm.sizes.is_unknown(value)
    return [value] if is_free and type(settled(value)) is not int else []


def _example(vm: Interpreter, value: Any) -> Any:
    """As it is in this call, with no guard. MISSING if it cannot be a key."""
    if type(value) in (tuple, torch.Size):
        items = [_example(vm, item) for item in value]
        return MISSING if any(item is MISSING for item in items) else type(value)(items)
    if type(value) in SYMBOLIC:
        return value.value if type(value) is Varying else hint(size_of(value))
    is_key = is_constant(value) or (vm.outside.record(value) and type(value).__hash__ is object.__hash__)
    return value if is_key else MISSING


def _inlined(vm: Interpreter, cached: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """A function that only computes plain data from its arguments gives the same without its cache, for any size.

    That of the user must also read nothing else and give nothing that can be changed, or a stale result would show.
    """
    function, keywords, given = cached.__wrapped__, tuple(kwargs), (*args, *kwargs.values())
    if type(function) is not FunctionType or vm.is_aside or (examples := _example(vm, given)) is MISSING:
        return UNHANDLED
    is_own = not is_library(function.__code__.co_filename)

    def computed(machine: Interpreter, values: Args) -> Any:
        def is_changeable(value: Any, by_name: bool) -> bool:
            return by_name or (type(value) in (list, dict, set) and bool(machine.outside.record(value)))

        before = machine.graph.mode.dispatched, len(machine.outside.effects)
        with watching(machine, is_changeable) if is_own else nullcontext():
            result = machine.call(_call, machine.outside.adopt(function), keywords, *values)
        is_pure = before == (machine.graph.mode.dispatched, len(machine.outside.effects))
        is_data = _example(machine, result) is not MISSING if is_own else True
        return result if is_pure and is_data and data.is_plain(machine, result) else UNHANDLED

    if id(cached) not in vm.tried_caches:
        with vm.aside() as side:
            try:
                read = tuple(side.outside.read(value, Source.constant(value)) for value in examples)
                vm.tried_caches[id(cached)] = computed(side, read) is not UNHANDLED
            except (Unsupported, Raised, Changeable):
                return UNHANDLED
    if not vm.tried_caches[id(cached)]:
        return UNHANDLED
    vm.outside.fix_identity(cached)
    why = vm.between_graphs(function.__name__, "it is cached, and does more than compute on its arguments")
    with suppress(Changeable):
        if (result := computed(vm, given)) is not UNHANDLED:
            vm.outside.cache_hits += [(cached, keywords, *given)] * is_own
            return result
    raise why


def _wrote_inputs(vm: Interpreter) -> bool:
    return not vm.graph.mode.writes.keys().isdisjoint(vm.graph.mode.by_memory)


def _work_ahead(vm: Interpreter, cached: Any, keywords: tuple[str, ...], values: list[Any]) -> Any:
    """Find the result of a first call, if the order cannot matter. Interpreting it on the side shows what it touches.

    Behind an operator that may fail, the program may never make the call. So the result is only promised to the
    guards, and this returns the effect that puts it in the cache.
    """
    info, function = cached.cache_info(), cached.__wrapped__
    held = info.currsize + len(_promised.results.get(cached, ()))
    if held == info.maxsize or vm.is_aside:  # It would evict what the segment may already have used.
        return None
    with vm.aside() as side:
        try:
            given = [side.outside.read(value, Source.constant(value)) for value in (function, *values)]
            result, may_fail = side.call(_call, given[0], keywords, *given[1:]), bool(vm.graph.mode.risks)
        except (Unsupported, Raised):
            code = getattr(function, "__code__", None)
            if not (code and is_library(code.co_filename) and is_constant(tuple(values)) and may_enter_a_library(vm)):
                return None
            result, may_fail = MISSING, False
        is_repeatable = may_fail and is_constant(result) and not side.ambient.entry
        # It may log, as `warning_once` does, if that comes in its turn.
        may_log = is_repeatable or not (may_fail or any(effect.site for effect in vm.outside.effects))
        if any(not (may_log and effect.site) for effect in side.outside.effects) or _wrote_inputs(side):
            return None
        reads_too_soon = vm.outside.is_seen_by(side.outside) or (side.graph.tensors and _wrote_inputs(vm))
        if reads_too_soon or side.graph.mode.random_on or side.graph.mode.communication.count:
            return None
    if may_fail and not is_repeatable and (type(function) is not FunctionType or hook.unavailable_reason()):
        return None
    try:
        result = result if is_repeatable else vm.native(_call, function if may_fail else cached, keywords, *values)
    except Raised:
        return None
    if not may_fail:
        _called_early.setdefault(cached, Counter())[hash(tuple(values))] += 1
        return None
    key = _key(cached.cache_parameters()["typed"], keywords, tuple(values), gc.get_referents(cached)[_MARK_AT])
    _promised.results.setdefault(cached, {})[key] = result
    return _keeping(cached, is_repeatable)


def _keeping(cached: Any, is_repeatable: bool) -> Callable[..., None]:
    """A cache takes only what its function returns, so the frame hook makes that return the promised object."""
    is_owed = not is_repeatable

    def first_call(result: Any, keywords: tuple[str, ...], *values: Any) -> None:
        nonlocal is_owed
        if is_owed:
            hook.call_with_result(cached.__wrapped__, result, _call, cached, keywords, *values)
        else:
            _call(cached, keywords, *values)
        is_owed = False

    return first_call


def forget_promises() -> None:
    """They hold for one call, whose guards have now seen them."""
    _promised.results.clear()


def with_first_calls(outside: Outside) -> list[Effect]:
    """A segment's effects, with the calls of cached functions among them."""
    effects = [*outside.effects, *[Effect(consult_caches, tuple(outside.cache_hits))] * bool(outside.cache_hits)]
    for earlier, own in reversed(outside.first_calls):
        position = len(set(map(id, earlier)).intersection(map(id, effects)))
        effects[position:position] = [call for call in own if call.args]
    return effects


def _key(typed: bool, keywords: tuple[str, ...], values: Args, mark: Any) -> Any:
    positional = len(values) - len(keywords)
    key = values[:positional]
    if keywords:
        key += (mark, *(part for pair in zip(keywords, values[positional:], strict=True) for part in pair))
    if typed:
        return key + tuple(map(type, values))
    return key[0] if len(key) == 1 and type(key[0]) in (int, str) else key


def held_by(cached: Any, typed: bool, keywords: tuple[str, ...], *values: Any) -> Any:
    """What the cache holds for a call, or MISSING. Only the garbage collector is shown that without a call."""
    parts = gc.get_referents(cached)
    key = _key(typed, keywords, values, parts[_MARK_AT])
    if (found := parts[_MARK_AT - 2].get(key, MISSING)) is MISSING:
        return _promised.results.get(cached, {}).get(key, MISSING)
    if type(found) is not parts[_MARK_AT + 1]:
        return found
    links = range(len(parts) + _MARK_AT - 5, 0, -3)
    return next(parts[n + 1] for n in links if hash(parts[n]) == hash(key) and parts[n] == key)


# The parts are the class; a key, a result and a class for each link of a bounded cache; the dictionary of results or
# of links; the function; the mark that precedes keywords in a key; the class of links; and a few more.
_PARTS = [type(part) for part in gc.get_referents(functools.lru_cache(len))]
_MARK_AT = _PARTS.index(object) - len(_PARTS)


def _call(function: Any, keywords: tuple[str, ...], *values: Any) -> Any:
    positional = len(values) - len(keywords)
    return function(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))


def consult_caches(*hits: Args) -> None:
    """As the program does, for their statistics and their order of eviction. A call that capture made counts."""
    for hit in hits:
        if (owed := _called_early.get(hit[0])) and owed[key := hash(hit[2:])]:
            owed -= Counter([key])
        else:
            _call(*hit)
