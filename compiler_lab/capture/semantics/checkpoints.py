"""`torch.utils.checkpoint`. Its function is inlined, and the origin of each node says that it is checkpointed.

Eager runs the function a second time, during the backward. A graph repeats only its operators, so a function that does
anything else is left to eager. See `autograd.checkpoints`.
"""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.aten.tracer import type_of
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting.outside import Effect
from compiler_lab.capture.interpreting.values import MISSING, UNHANDLED, is_constant, same
from compiler_lab.capture.recording import ambient, transforms
from compiler_lab.capture.recording.sampling import Ran
from compiler_lab.capture.semantics import iteration
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_HOME = "torch.utils.checkpoint"
CHECKPOINT = _HOME, "checkpoint"

_SETTINGS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
_DETACH = torch.ops.aten.detach.default  # No policy is asked about it.
_MOVE_IT_OUT = "Move that out of the function that is checkpointed."


@dataclass
class Selective:
    """Stands for either of the contexts of a selective checkpoint."""

    policy: Any


@handles(CHECKPOINT)
def _checkpoint(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    if not args:  # It makes a decorator.
        return UNHANDLED
    settings = {name: kwargs.pop(name) for name in (*_SETTINGS, "respect_saved_tensors_hooks") if name in kwargs}
    return _call(vm, args[0], args[1:], kwargs, **settings)


@handles((_HOME, "_checkpoint_impl"))
def _call(vm: Interpreter, function: Any, args: Any, kwargs: Any, **settings: Any) -> Any:
    args, kwargs, graph = iteration.items(vm, args), vm.outside.contents(kwargs), vm.graph
    is_recorded = vm.ambient.get(ambient.GRAD)
    if settings.get("use_reentrant") is True and not (is_recorded or kwargs or _contexts(settings)):
        vm.call(vm.outside.adopt(sys.modules[_HOME].check_backward_validity), args)
        return vm.dispatch(function, *args)
    _require_usual(vm, settings)
    if not is_recorded and not _contexts(settings):
        return vm.dispatch(function, *args, **kwargs)
    policy = _policy(vm, _contexts(settings))
    assert graph.mode.data_dependent is not None
    log, outer = graph.mode.data_dependent.sampler.log, graph.checkpoint
    first, dispatched, writes = len(log), graph.mode.dispatched, graph.mode.writes.copy()
    effects, draws = len(vm.outside.effects), graph.mode.random_on.total()
    graph.checkpoints += not outer
    graph.checkpoint = graph.checkpoints
    try:
        result = vm.call(function, *args, **kwargs)
        made = {x.memory for ran in log[first:] for x in _fresh_results(ran)}
        result = _unsaved(vm, result, made)
    finally:
        graph.checkpoint = outer

    if is_recorded and not (graph.mode.writes - writes).keys() <= made:
        reason = "This checkpointed function writes to a tensor that it did not make, which eager then does twice."
        raise Unsupported(reason, f"{_MOVE_IT_OUT} A batch norm's running statistics are such tensors.")
    if is_recorded and _leave_a_mark(vm.outside.effects[effects:]):
        raise Unsupported("This checkpointed function has side effects, which eager then has twice.", _MOVE_IT_OUT)
    if graph.mode.random_on.total() > draws and not vm.truth(settings.get("preserve_rng_state", True)):
        reason = "This checkpointed function draws random numbers, and would draw others in the backward."
        raise Unsupported(reason, "Leave preserve_rng_state on.")
    if policy is not None:
        _ask_policy(vm, policy, log[first:], dispatched)
    return result


def _contexts(settings: dict[str, Any]) -> Any:
    found = settings.get("context_fn")
    return None if found is sys.modules[_HOME].noop_context_fn else found


def _require_usual(vm: Interpreter, settings: dict[str, Any]) -> None:
    if settings.get("use_reentrant") is not False:
        reason = "A reentrant checkpoint runs a backward of its own inside the backward, which a graph cannot."
        raise Unsupported(reason, "Pass use_reentrant=False.")
    if settings.get("debug", False) is not False:
        raise Unsupported("A checkpoint with debug=True must see each operator.", "Leave debug off.")
    if vm.sizes.fix(settings.get("determinism_check", "none")) not in ("default", "none"):
        raise Unsupported("This is no determinism_check that checkpoint knows.", "", "fails")
    if transforms.is_inside(vm):
        raise Unsupported("A checkpoint cannot be transformed.", "Call the function directly.")


def _unsaved(vm: Interpreter, result: Any, made: set[object]) -> Any:
    """Eager saves no result of a checkpoint, so the program may write to one. In a compiled graph a clone is free."""
    items = result if type(result) in (tuple, list) else [result]
    uses = Counter(x.memory for x in items if type(x) is Proxy)

    def unsaved(x: Any) -> Any:
        is_alone = type(x) is Proxy and x.memory in made and uses[x.memory] == 1
        return vm.call(torch.clone, x) if is_alone and x.requires_grad and type_of(x).is_dense else x

    return type(result)(map(unsaved, items)) if items is result else unsaved(result)


def _leave_a_mark(effects: list[Effect]) -> bool:
    """Setting an entry for a while does not."""
    entries = {(id(x.args[0]), x.args[1]): x.args for x in effects if x.function is dict.__setitem__}
    if any(x.function not in (dict.__setitem__, torch.clear_autocast_cache) for x in effects):
        return True
    return not all(
        is_constant(new) and same(dict.get(table, key, MISSING), new) for table, key, new in entries.values()
    )


def _fresh_results(ran: Ran) -> list[Any]:
    given = {getattr(x, "memory", None) for x in (*ran.args[:1], *ran.written)}
    return [x for x in ran.results if getattr(x, "memory", None) not in given]


# Selective checkpoints.


@handles((_HOME, "create_selective_checkpoint_contexts"))
def _selective(vm: Interpreter, policy_fn_or_list: Any, allow_cache_entry_mutation: Any = False) -> Any:
    if not vm.graph.is_muted:  # The program has called it, and not the checkpoint.
        raise Unsupported("These contexts are made outside a checkpoint.", "Pass a context_fn that makes them.")
    return Selective(policy_fn_or_list), Selective(policy_fn_or_list)


def _policy(vm: Interpreter, context_fn: Any) -> Any:
    if context_fn is None:
        return None
    with vm.graph.muted():
        contexts = iteration.items(vm, vm.call(context_fn))
    if [type(context) for context in contexts] != [Selective] * 2:
        reason = "This checkpoint enters contexts of the program's own, in the forward and in the backward."
        raise Unsupported(reason, "Only those of create_selective_checkpoint_contexts are captured.")
    return contexts[0].policy


def _ask_policy(vm: Interpreter, policy: Any, log: list[Ran], dispatched: int) -> None:
    """Note on each node of the checkpoint which of the operators beneath it are to be kept."""
    nodes = takewhile(lambda node: node.meta.get("dispatched", 0) > dispatched, reversed(vm.graph.fx.nodes))
    start = 0
    for node in list(nodes)[::-1]:
        end = node.meta["dispatched"] - dispatched
        with vm.graph.muted():
            kept = {ran.op for ran in log[start:end] if ran.op is not _DETACH and _keeps(vm, policy, ran)}
        node.meta["kept"], start = kept, end


def _keeps(vm: Interpreter, policy: Any, ran: Ran) -> bool:
    home, op = sys.modules[_HOME], vm.outside.adopt(ran.op, str(ran.op))
    vm.outside.fix_identity(op)
    if vm.type_of(policy) is list:
        listed = iteration.items(vm, policy)
        if any(type(each) is not type(op) for each in listed):
            raise Unsupported("A checkpoint's policy may list only overloads of operators.", "", "fails")
        for each in listed:
            vm.outside.fix_identity(each)
        return any(each is op for each in listed)
    context = home.SelectiveCheckpointContext(is_recompute=False)
    context.op_output = ran.results[0] if len(ran.results) == 1 else tuple(ran.results)
    choice = vm.call(policy, context, op, *ran.args, **ran.kwargs)
    return choice is True or any(choice is home.CheckpointPolicy[name] for name in ("MUST_SAVE", "PREFER_SAVE"))
