"""`torch.distributed`. A collective is two nodes once traced: one starts it, and one waits for its result.

    dist.all_reduce(y)   ->   y.copy_(wait_tensor(all_reduce(y, "sum", "0")))

A node knows its group by name, and the guards look that name up. `recording.communication` sees to it that no
collective runs twice.
"""

from __future__ import annotations

import importlib
import inspect
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from compiler_lab import internals
from compiler_lab.capture.interpreting.values import UNHANDLED, is_constant, words
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.capture.semantics.tensors import call_operator
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_FUNCTIONAL = words(
    "all_reduce all_gather_single all_gather_tensor reduce_scatter_single reduce_scatter_tensor all_to_all_single "
    "broadcast all_reduce_coalesced wait_tensor"
)
_REDUCTIONS = words("sum avg product min max band bor bxor")


def _functional() -> Any:
    return importlib.import_module(internals.FUNCTIONAL_COLLECTIVES)


def _ask(vm: Interpreter, question: Any, *args: Any) -> Any:
    """About objects that existed before the call. The guards ask again."""
    args = tuple(map(vm.sizes.fix, args))
    if not all(is_constant(arg) or vm.outside.record(arg) for arg in args):
        return UNHANDLED
    return vm.outside.query(question, *args)


def _name_of(group: Any, *dim: int) -> str | None:
    if group is None or type(group) is int:  # A process that is not in the group has a number in its place.
        return dist.group.WORLD.group_name if group is None and dist.group.WORLD else None
    return _functional()._resolve_group_name((group, *dim) if dim else group)  # type: ignore[no-any-return]


def _group_name(vm: Interpreter, group: Any) -> str | None:
    name = UNHANDLED if type(group) is list else _ask(vm, _name_of, *(group if type(group) is tuple else [group]))
    return None if name is UNHANDLED else vm.sizes.fix(name)


def _as_a_node(name: str) -> None:
    @handles((internals.FUNCTIONAL_COLLECTIVES, name))
    def call(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(_functional(), name)
        bound = vm.native(inspect.signature(function).bind, *args, **kwargs)
        if "group" in bound.arguments:
            if (group := _group_name(vm, bound.arguments["group"])) is None:
                return UNHANDLED
            bound.arguments["group"] = group
        result = call_operator(vm, function, bound.args, bound.kwargs)
        vm.graph.mode.communication.results.add(id(result))
        return result


for _name in _FUNCTIONAL:
    _as_a_node(_name)


# The forms that write in place. Autograd does not follow them.


def _usual_group(vm: Interpreter, tensors: list[Any], group: Any, async_op: Any) -> str | None:
    """None leaves the call to CPython."""
    is_plain = all(type(x) is Proxy and vm.type_of(x) is Tensor and not x.requires_grad for x in tensors)
    if not is_plain or async_op is not False or vm.graph.is_muted or not all(x.is_contiguous() for x in tensors):
        return None
    if not all(x.dtype is tensors[0].dtype and not x.is_complex() and x.dtype is not torch.bool for x in tensors):
        return None
    if (name := _group_name(vm, group)) is not None:
        vm.graph.mode.communication.keep_from_gradients()
    return name


def _reduction(op: Any) -> str | None:
    name = "sum" if op is None else op.name.lower() if is_constant(op) and hasattr(op, "name") else None
    return name if name in _REDUCTIONS else None


def _run(vm: Interpreter, name: str, x: Proxy, *settings: Any) -> Any:
    _functional()  # It describes the operators' results.
    started = call_operator(vm, getattr(internals.collectives, name).default, (x, *settings), {})
    return call_operator(vm, internals.collectives.wait_tensor.default, (started,), {})


def _store(vm: Interpreter, target: Proxy, result: Proxy) -> None:
    """PyTorch's own does not count the write."""
    vm.call(Tensor.copy_, vm.call(getattr, target, "data"), vm.call(Tensor.reshape, result, target.shape))


def _all_reduce(vm: Interpreter, tensor: Any, op: Any = None, group: Any = None, async_op: Any = False) -> Any:
    if not (how := _reduction(op)) or not (name := _usual_group(vm, [tensor], group, async_op)):
        return UNHANDLED
    return _store(vm, tensor, _run(vm, "all_reduce", tensor, how, name))


def _broadcast(
    vm: Interpreter, tensor: Any, src: Any = None, group: Any = None, async_op: Any = False, **more: Any
) -> Any:
    is_usual = group is None and not more and vm.type_of(src) is int  # In another group, ranks are numbered twice.
    if not is_usual or not (name := _usual_group(vm, [tensor], group, async_op)):
        return UNHANDLED
    return _store(vm, tensor, _run(vm, "broadcast", tensor, vm.sizes.fix(src), name))


def _size_of(vm: Interpreter, group: Any) -> int:
    return vm.sizes.fix(_ask(vm, dist.get_world_size, group))  # type: ignore[no-any-return]


def _all_gather(vm: Interpreter, tensor_list: Any, tensor: Any, group: Any = None, async_op: Any = False) -> Any:
    parts: list[Any] = list(vm.outside.contents(tensor_list)) if type(tensor_list) is list else [None]
    if not (name := _usual_group(vm, [tensor, *parts], group, async_op)):
        return UNHANDLED
    if len(parts) != _size_of(vm, group) or any(part.shape != tensor.shape for part in parts):
        return UNHANDLED
    gathered = _run(vm, "all_gather_into_tensor", vm.call(Tensor.unsqueeze, tensor, 0), len(parts), name)
    for rank, part in enumerate(parts):
        _store(vm, part, vm.call(torch.select, gathered, 0, rank))
    return None


def _is_made_of(whole: Proxy, part: Proxy, count: int) -> bool:
    return bool(part.ndim and whole.shape == (count * part.shape[0], *part.shape[1:]))


def _all_gather_single(
    vm: Interpreter, output_tensor: Any, input_tensor: Any, group: Any = None, async_op: Any = False
) -> Any:
    name = _usual_group(vm, [output_tensor, input_tensor], group, async_op)
    if not name or not _is_made_of(output_tensor, input_tensor, count := _size_of(vm, group)):
        return UNHANDLED
    return _store(vm, output_tensor, _run(vm, "all_gather_into_tensor", input_tensor, count, name))


def _reduce_scatter_single(
    vm: Interpreter, output: Any, input: Any, op: Any = None, group: Any = None, async_op: Any = False
) -> Any:
    name = (how := _reduction(op)) and _usual_group(vm, [output, input], group, async_op)
    if not name or not _is_made_of(input, output, count := _size_of(vm, group)):
        return UNHANDLED
    return _store(vm, output, _run(vm, "reduce_scatter_tensor", input, how, count, name))


def _question(function: Any) -> Any:
    """Each takes at most one argument beside its object, so that may as well be passed by position."""
    return lambda vm, /, *args, **named: _ask(vm, function, *args, *named.values())


if dist.is_available():
    handles(dist.all_reduce)(_all_reduce)
    handles(dist.broadcast)(_broadcast)
    handles(dist.all_gather)(_all_gather)
    handles(getattr(dist, "all_gather_single", dist.all_gather_into_tensor))(_all_gather_single)
    handles(getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor))(_reduce_scatter_single)
    for _function in (dist.get_rank, dist.get_world_size, dist.DeviceMesh.get_group, dist.DeviceMesh.get_local_rank):
        handles(_function)(_question(_function))
