"""`compile`, and the few functions that steer it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.capture import callables, program, sharing
from compiler_lab.capture.breaks import GraphBreakError
from compiler_lab.capture.history import History
from compiler_lab.capture.recording.marks import MARKED_DIMS, is_within, outside_of
from compiler_lab.capture.semantics.wrappers import unwrap_torch_compile
from compiler_lab.options import Options
from compiler_lab.pipeline.backends import parse_options

__all__ = [
    "GraphBreakError",
    "compile",
    "compile_with",
    "disable",
    "graph_break",
    "history_of",
    "history_within",
    "mark_dynamic",
    "reset",
]


def compile(
    model: Any = None,
    mode: str | None = "default",
    dynamic: bool | None = None,
    fullgraph: bool = False,
    backend: str | Callable[..., Any] = "lab",
    options: Mapping[str, Any] | None = None,
    *,
    disable: bool = False,
    recompile_limit: int | None = None,
) -> Any:
    """Compile a function or a module on its first call. Also a decorator, with or without arguments.

    `dynamic=None` makes a size symbolic once it is seen to change, `True` from the start, and `False` never.
    `fullgraph=True` raises `GraphBreakError` at the first graph break. `disable=True` returns `model` as it is.
    `recompile_limit` is how often one function may be compiled. By default it is PyTorch's setting of that name.
    """
    if recompile_limit is not None and (type(recompile_limit) is not int or recompile_limit < 1):
        raise ValueError(f"recompile_limit must be a whole number of at least 1, or None, not {recompile_limit!r}.")
    parsed = parse_options(mode, dynamic, fullgraph, backend, options)
    parsed = replace(parsed, recompile_limit=recompile_limit, steered=True)

    def decorate(target: Any) -> Any:
        return target if disable else compile_with(target, parsed)

    return decorate if model is None else decorate(model)


def compile_with(target: Any, options: Options, history: History | None = None, varying: Collection[str] = ()) -> Any:
    """As `compile`, recording into `history`. `varying` names variables that will differ from call to call."""
    if not callable(target):
        raise TypeError(f"compile takes a function or a torch.nn.Module, not {type(target).__name__!r}.")
    compiled = program.Program(options, History() if history is None else history, varying)
    if (inner := unwrap_torch_compile(target)) is not target:
        compiled.note("What was given is wrapped by torch.compile. It was unwrapped.")
    inner = callables.original_of(inner)
    is_module = isinstance(inner, torch.nn.Module)
    return (callables.compiled_module if is_module else callables.compiled_function)(inner, compiled)


def history_of(compiled: Any) -> History:
    """What capture has done so far for a function or a module that `compile` returned."""
    if (found := callables.program_of(compiled)) is None:
        raise TypeError(
            f"Expected a function or a module that compiler_lab.compile returned, not {type(compiled).__name__!r}."
        )
    return found.history


def history_within(target: Any) -> History:
    """As `history_of`, together with all that has been compiled inside a module, which may itself be a plain one."""
    parts = [target]
    for module in target.modules() if isinstance(target, torch.nn.Module) else ():
        parts += [module, *(part for owner in (module, *type(module).__mro__) for part in vars(owner).values())]
    found = {id(each.history): each.history for each in map(callables.program_of, parts) if each}
    return sharing.merged(list(found.values()) or [history_of(target)])


def disable(fn: Any = None) -> Any:
    """Make `fn`, and all that it calls, run eagerly. A call to it from compiled code is a graph break."""
    if fn is None:
        return disable
    if not callable(fn):
        raise TypeError(f"disable takes a function, not {type(fn).__name__!r}.")
    return callables.disabled_function(fn)


def graph_break() -> None:
    """End the current graph here. Outside compiled code it does nothing."""


vars(graph_break)["_torchdynamo_disable"] = True  # So that it ends a graph of torch.compile's too.


def mark_dynamic(
    tensor: torch.Tensor, dim: int | Sequence[int], *, min: int | None = None, max: int | None = None
) -> None:
    """Make a size of `tensor` symbolic from the first compile on. The code is then good for `min` to `max`."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic takes a tensor, not {type(tensor).__name__!r}.")
    dims = [dim] if isinstance(dim, int) else list(dim)
    for each in dims:
        if not -tensor.ndim <= each < tensor.ndim:
            raise IndexError(f"mark_dynamic was given dimension {each} of a tensor that has {tensor.ndim}.")
        if not is_within(tensor.shape[each], (min, max)):
            raise ValueError(outside_of(f"The size of dimension {each}", tensor.shape[each], (min, max)))
    marked = {each % tensor.ndim: (min, max) for each in dims}
    vars(tensor)[MARKED_DIMS] = vars(tensor).get(MARKED_DIMS, {}) | marked


def reset() -> None:
    """Forget all compiled code. Each compiled function compiles again on its next call."""
    program.reset()
