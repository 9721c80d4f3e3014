"""`decompose`, which shows how an operator lowers, and the two functions with which users change what is compiled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from compiler_lab import api, internals
from compiler_lab.aten.libraries import is_pure
from compiler_lab.aten.rewrites import patterns
from compiler_lab.aten.tracer import Tracer, type_of
from compiler_lab.internals import OpOverload, OpOverloadPacket
from compiler_lab.ir.boundary import INPUT
from compiler_lab.ir.graph import Unsupported, map_arguments
from compiler_lab.ir.origin import Origin, Span
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.prims.builder import Prim
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.decompose import REGISTERED
from compiler_lab.prims.lower import lower
from compiler_lab.proxy import DataDependent, NoMetadata
from compiler_lab.proxy.mode import is_composite
from compiler_lab.proxy.tensor import tensors_in


@dataclass(frozen=True, repr=False)
class Lowered:
    """What `decompose` found. It prints as its two listings."""

    aten: str
    prims: str
    prim_names: tuple[str, ...]  # Each once, in order of first use.
    library_calls: tuple[str, ...]
    fallbacks: tuple[str, ...]

    def __repr__(self) -> str:
        whole = {"Library calls": self.library_calls, "Fallbacks, which run eagerly": self.fallbacks}
        notes = [f"# {title}: {', '.join(names)}" for title, names in whole.items() if names]
        return "\n\n".join([f"# ATen\n{self.aten.strip()}", f"# Prims\n{self.prims.strip()}", *notes])


def decompose(op: Callable[..., Any], /, *example_args: Any, **example_kwargs: Any) -> Lowered:
    """How `op(*example_args)` becomes ATen operators, and then prims. The examples are neither read nor changed.

    `op` is an ATen operator, or any function of tensors that does not branch on their values.
    """
    if not callable(op):
        raise TypeError(f"decompose takes an operator or a function, such as torch.softmax, not {op!r}.")
    tracer = Tracer(SizeEnv(), Origin((Span("<decompose>", 1),)), ("decompose",))

    def proxy(value: Any) -> Any:
        return tracer.add_input("x", type_of(value)) if isinstance(value, torch.Tensor) else value

    args, kwargs = map_arguments(proxy, (example_args, example_kwargs))
    name = getattr(op, "__name__", type(op).__name__)
    try:
        with tracer, torch.no_grad():
            results = op(*args, **kwargs)
        tracer.hand_back(tensors_in(results))
        aten = tracer.graph.finish(is_pure)
        prims = lower(aten)
    except (DataDependent, NoMetadata) as error:
        raise ValueError(f"{name} has no prims, because the result of {error} is unknown until it runs.") from None
    except Unsupported as reason:
        raise ValueError(f"{name} has no prims, because {reason}.") from None
    ops = [node.op for node in prims.nodes]
    return Lowered(
        str(aten.listing()),
        str(prims.listing()),
        tuple(dict.fromkeys(op.name for op in ops if isinstance(op, Prim))),
        tuple(op.name for op in ops if isinstance(op, Extern) and op.library),
        tuple(op.name for op in ops if isinstance(op, Extern) and not op.library),
    )


def register_decomposition(op: Any, fn: Any = ...) -> Any:
    """Lower `op` by tracing `fn`, which takes the same arguments. Also a decorator. `fn=None` removes it again.

    `op` is an operator such as `torch.ops.aten.gelu`, one of its overloads, or a `torch.library.custom_op`.
    `fn` may return `NotImplemented` for arguments that it leaves to us. Compiled code compiles again.
    """
    overloads = _overloads(op)

    def register(fn: Callable[..., Any] | None) -> Callable[..., Any] | None:
        if fn is not None and not callable(fn):
            raise TypeError(f"A decomposition is a function of the operator's arguments, not {fn!r}.")
        for overload in overloads:
            if fn is None:
                REGISTERED.pop(overload, None)
            else:
                REGISTERED[overload] = fn
        api.reset()
        return fn

    return register if fn is ... else register(fn)


def _overloads(op: Any) -> list[OpOverload]:
    op = getattr(op, "_opoverload", op)
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise TypeError(
            f"register_decomposition takes an operator such as torch.ops.aten.gelu, not {op!r}. "
            "decompose(function, *example_args) shows the operators that a function calls."
        )
    every = [getattr(op, name) for name in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]
    dispatched = [x for x in every if internals.dispatch_has_kernel(x.name())]  # The others are TorchScript's own.
    if lowered := [x for x in dispatched if not x._schema.is_mutable and not is_composite(x)]:
        return lowered
    raise ValueError(
        f"{op} never reaches the lowering, since tracing has already replaced it with other operators. "
        f"decompose(torch.ops.{op}, *example_args) shows which."
    )


def register_pattern(
    pattern: patterns.Function, *example_inputs: torch.Tensor
) -> Callable[[patterns.Function | None], patterns.Function | None]:
    """A decorator for the function that replaces `pattern`. Given None instead, it removes the pattern again.

    Both take the same tensors and return one. The examples serve to trace the pattern, which then matches the same
    operators and numbers at any size. Gradients are those of the original. Compiled code compiles again.
    """
    if not callable(pattern) or not all(isinstance(x, torch.Tensor) for x in example_inputs):
        raise TypeError("register_pattern takes a function of tensors, and then an example of each tensor.")
    origin = Origin((Span("<pattern>", 1),))
    try:
        graph = patterns.traced(pattern, [type_of(x) for x in example_inputs], SizeEnv(), origin)
    except Exception as error:
        raise ValueError(f"The pattern cannot be traced on its examples: {type(error).__name__}: {error}") from error
    if graph.outputs[0].op is INPUT or not all(graph.users()[node] for node in graph.inputs):
        raise ValueError("A pattern must compute something, and use each of its inputs.")

    def register(replacement: patterns.Function | None) -> patterns.Function | None:
        if replacement is None:
            patterns.REGISTERED.pop(str(graph.listing()), None)
        else:
            patterns.REGISTERED[str(graph.listing())] = patterns.Pattern(graph, replacement)
        api.reset()
        return replacement

    return register
