"""Functions under `functools.lru_cache`. The program gets the very object that the cache holds, and guards watch it."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from compiler_lab.capture import hook
from compiler_lab.capture.breaks import Unsupported, is_library
from compiler_lab.capture.guarding.sources import Source, spell
from compiler_lab.capture.interpreting.outside import Effect, Outside
from compiler_lab.capture.interpreting.values import MISSING, Raised, is_constant
from compiler_lab.capture.semantics import data
from compiler_lab.capture.semantics.once import in_its_turn, may_enter_a_library
from compiler_lab.capture.semantics.registry import calls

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
        if reads_too_soon or side.graph.mode.random_on:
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
