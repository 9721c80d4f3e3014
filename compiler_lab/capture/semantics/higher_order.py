"""PyTorch's operators that take functions, such as `cond`, `while_loop`, `scan` and `associative_scan`.

Where one must look at a tensor to know what to run, the graph ends and CPython does. That is a boundary and no break.
What follows is compiled once for each way that it goes, so a loop's body is one graph that runs on every turn.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.aten.libraries import library_of
from compiler_lab.capture.breaks import Again, Unsupported
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.values import UNHANDLED, Raised
from compiler_lab.capture.recording import ambient, transforms
from compiler_lab.capture.semantics import iteration
from compiler_lab.capture.semantics.registry import always, handles, means
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_HOME = "torch._higher_order_ops"
_MOST_WASTED = 64  # Operators in both branches. Up to here, computing both is quicker than waiting to know which.
_LONGEST_UNROLLED, _STEPS_IN_A_GRAPH = 32, 8

means((f"{_HOME}.invoke_subgraph", "invoke_subgraph_placeholder"), polyfills.call)
means((f"{_HOME}.utils", "_maybe_compile_and_run_fn"), polyfills.call)
always(None, (f"{_HOME}.utils", "validate_subgraph_args_types"))


def _may_end_the_graph(vm: Interpreter) -> bool:
    return not (vm.is_nested or vm.graph.gate or vm.graph.is_muted or transforms.is_inside(vm))


class _Decision:
    """Its truth is that of a tensor, and is asked between two graphs."""

    def __init__(self, condition: Tensor) -> None:
        self.condition = condition

    def __bool__(self) -> bool:
        return bool(self.condition)


def _between_graphs(vm: Interpreter, asked: Any) -> Any:
    raise Unsupported("Python looks at a condition.", "", "quiet", vm.step)


handles(_Decision.__bool__)(_between_graphs)


def _decided(vm: Interpreter, condition: Any, name: str) -> Any:
    if type(condition) is not Proxy:
        return condition
    if not _may_end_the_graph(vm):
        reason = f"This {name} has to end the graph to see its condition, which it cannot do from in here."
        raise Unsupported(reason, "Move it out of the checkpoint, transform or autograd.Function around it.")
    return vm.call(_Decision, condition)


def _differentiable_reads(vm: Interpreter, function: Any, operands: Sequence[Any]) -> list[Proxy]:
    """The tensors from outside it that it uses. If it does not run, PyTorch gives them gradients of zero."""
    earlier, found = vm.graph.results(), dict[int, Proxy]()

    def note(value: Any) -> Any:
        if _is_differentiable_from_outside(vm, value, earlier):
            found[id(value)] = value
        return value

    if vm.ambient.get(ambient.GRAD):
        effects = len(vm.outside.effects)
        with vm.graph.muted(), vm.graph.gated(note):
            vm.call(function, *map(note, operands))
        if len(vm.outside.effects) > effects:
            raise Unsupported("A function that is given to cond or while_loop has side effects.", "", "fails")
    return list(found.values())


def _is_differentiable_from_outside(vm: Interpreter, value: Any, earlier: set[int]) -> bool:
    return type(value) is Proxy and value.requires_grad and bool(id(value) in earlier or vm.outside.record(value))


def _depending_on(result: Any, unused: list[Tensor]) -> Any:
    """The same values, with a gradient of zero for each of those tensors."""
    if not unused:
        return result
    leaves, structure = internals.tree_flatten(result)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
            for tensor in unused:
                leaves[position] = leaves[position] - tensor[None][:0].sum().real.to(leaf.device, leaf.dtype)
    return internals.tree_unflatten(leaves, structure)


# `torch.cond`.


@handles((f"{_HOME}.cond", "cond"))
def _cond(vm: Interpreter, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """It runs one branch. But where both are short and harmless, the graph computes both and selects."""
    operands = iteration.items(vm, operands)
    if type(pred) is not Proxy:
        return vm.dispatch(_one_branch, pred, true_fn, false_fn, operands, ([], []))
    if vm.spans() in vm.point.branching:
        reads = [_differentiable_reads(vm, branch, operands) for branch in (true_fn, false_fn)]
        unused = [[x for x in reads[1 - n] if all(x is not y for y in reads[n])] for n in (0, 1)]
        return vm.dispatch(_one_branch, _decided(vm, pred, "cond"), true_fn, false_fn, operands, unused)
    place, may_branch = vm.spans(), _may_end_the_graph(vm)
    try:
        return _both_branches(vm, pred, true_fn, false_fn, operands, may_branch)
    except (Unsupported, Raised):
        if not may_branch:
            raise
    vm.point.branching.add(place)
    raise Again


def _one_branch(condition: Any, true_fn: Any, false_fn: Any, operands: Any, unused: Any) -> Any:
    if condition:
        return _depending_on(true_fn(*operands), unused[0])
    return _depending_on(false_fn(*operands), unused[1])


_SELECTING = "In here both branches are computed, so they must give tensors of the same shapes, and do nothing else."


def _both_branches(vm: Interpreter, pred: Proxy, true_fn: Any, false_fn: Any, operands: Any, may_branch: bool) -> Any:
    assert vm.graph.mode.data_dependent is not None
    log = vm.graph.mode.data_dependent.sampler.log
    taken = vm.call(torch.reshape, vm.call(torch.Tensor.bool, pred), ())
    before, start = _activity(vm), len(log)
    first = _run_branch(vm, taken, true_fn, operands)
    second = _run_branch(vm, vm.call(torch.logical_not, taken), false_fn, operands)
    if before != _activity(vm):
        raise Unsupported("A branch of this torch.cond writes, draws random numbers or may fail.", _SELECTING)
    if may_branch and (len(log) - start > _MOST_WASTED or any(library_of(ran.op) for ran in log[start:])):
        raise Unsupported("A branch of this torch.cond is too costly to compute in vain.")
    return _select(vm, taken, first, second)


def _activity(vm: Interpreter) -> tuple[int, ...]:
    mode = vm.graph.mode
    return mode.risks + mode.communication.count, mode.writes.total(), mode.random_on.total(), len(vm.outside.effects)


def _run_branch(vm: Interpreter, taken: Proxy, branch: Any, operands: list[Any]) -> Any:
    """Gradients leave a branch through a gate. That of the one not taken may be NaN, which times zero is still NaN."""
    outer, earlier, gated = vm.graph.gate, vm.graph.results(), dict[int, Proxy]()

    def gate(value: Any) -> Any:
        if not _is_differentiable_from_outside(vm, value, earlier):
            return value
        if id(value) not in gated:
            with vm.graph.gated(outer):
                gated[id(value)] = vm.call(torch.where, taken, value, vm.call(torch.detach, value))
        return gated[id(value)]

    with vm.graph.gated(gate):
        return vm.call(branch, *operands)


def _select(vm: Interpreter, taken: Proxy, first: Any, second: Any) -> Any:
    if type(first) in (tuple, list) and type(first) is type(second) and len(first) == len(second):
        return type(first)(_select(vm, taken, a, b) for a, b in zip(first, second, strict=True))
    if type(first) is not Proxy or type(second) is not Proxy:
        raise Unsupported("The results of this torch.cond are not all tensors.", _SELECTING)
    if first.dtype != second.dtype or not vm.call(operator.eq, first.shape, second.shape):
        raise Unsupported("The branches of this torch.cond give different shapes or types.", _SELECTING)
    return vm.call(torch.where, taken, first, second)


# `torch.while_loop`.


def _goes_on(condition: Any) -> Any:
    if not isinstance(condition, bool) and (condition.shape, condition.dtype) != ((), torch.bool):
        raise RuntimeError("cond_fn must return a boolean scalar tensor or a boolean")
    return _decision(condition)


def _decision(condition: Any) -> Any:
    return condition


handles(_decision)(lambda vm, condition: _decided(vm, condition, "while_loop"))


def _reads_of(function: Callable[..., Any], operands: Sequence[Any]) -> list[Tensor]:
    return []


handles(_reads_of)(lambda vm, function, operands: _differentiable_reads(vm, function, iteration.items(vm, operands)))


def _while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    if not _goes_on(cond_fn(*carried_inputs)):
        leaves, structure = internals.tree_flatten(tuple(carried_inputs))
        copies = internals.tree_unflatten([x.clone() if isinstance(x, Tensor) else x for x in leaves], structure)
        return _depending_on(copies, _reads_of(body_fn, carried_inputs))
    while True:
        result = body_fn(*carried_inputs)
        carried_inputs = (result,) if isinstance(result, Tensor) else result
        if not _goes_on(cond_fn(*carried_inputs)):
            return result


means((f"{_HOME}.while_loop", "while_loop"), _while_loop)


# `scan` and `associative_scan`. PyTorch's own code checks and flattens their arguments.


class _Pieces:
    """A long scan's operands, a few steps at a time. Asking for its truth, between two graphs, brings up the next."""

    left: Any
    structure: Any
    done: list[Any]

    def __init__(self, xs: list[Tensor]) -> None:
        self.xs, self.done = xs, []
        self.left = self.structure = None

    def __bool__(self) -> bool:
        if self.left is None:
            whole, rest = divmod(len(self.xs[0]), _STEPS_IN_A_GRAPH)
            lengths = [_STEPS_IN_A_GRAPH] * whole + [1] * rest
            self.left = zip(*(x.split_with_sizes(lengths) for x in self.xs), strict=True)
        self.next: Any = next(self.left, None)
        return self.next is not None

    def joined(self) -> list[Any]:
        return [None if parts[0] is None else torch.cat(parts).contiguous() for parts in zip(*self.done, strict=True)]


handles(_Pieces.__bool__, _Pieces.joined)(_between_graphs)


def _unrolled(combine_fn: Any, carry: Any, xs: Sequence[Tensor]) -> tuple[Any, list[Any], Any]:
    steps = []
    for step in zip(*[x.unbind() for x in xs], strict=True):
        carry, y = combine_fn(*internals.tree_flatten(carry)[0], *step)
        leaves, structure = internals.tree_flatten(y)
        steps.append(leaves)
    return (
        carry,
        [None if ys[0] is None else torch.stack(ys).contiguous() for ys in zip(*steps, strict=True)],
        structure,
    )


def _short_scan(combine_fn: Any, init: Any, xs: Any) -> Any:
    carry, ys, structure = _unrolled(combine_fn, init, xs)
    return carry, internals.tree_unflatten(ys, structure)


def _long_scan(combine_fn: Any, carry: Any, xs: Any) -> Any:
    pieces = _Pieces(xs)
    while True:
        if not pieces:
            return carry, internals.tree_unflatten(pieces.joined(), pieces.structure)
        carry, ys, pieces.structure = _unrolled(combine_fn, carry, pieces.next)
        pieces.done.append(ys)


@handles((f"{_HOME}.scan", "ScanOp.__call__"))
def _scan(vm: Interpreter, op: Any, combine_fn: Any, init: Any, xs: Any, additional_inputs: Any) -> Any:
    length = iteration.items(vm, xs)[0].shape[0]
    if length == 0:
        raise Unsupported("This scan has no steps to tell the shapes of its results.", "Test for that case beforehand.")
    is_long = _may_end_the_graph(vm) and (type(length) is not int or length > _LONGEST_UNROLLED)
    return vm.dispatch(_long_scan if is_long else _short_scan, combine_fn, init, xs)


def _associative_scan(generic: Any, combine_fn: Any, xs: Any) -> Any:
    leaves = generic(combine_fn, xs)
    return internals.tree_unflatten(leaves, combine_fn.keywords["spec"])


@handles((f"{_HOME}.associative_scan", "AssociativeScanOp.__call__"))
def _in_halves(vm: Interpreter, op: Any, combine_fn: Any, xs: Any, additional_inputs: Any) -> Any:
    """As eager computes it: pairs are combined, the half as long scan is made of those, and the gaps are filled."""
    generic = getattr(sys.modules[f"{_HOME}.associative_scan"], "generic_associative_scan", None)
    return vm.dispatch(_associative_scan, vm.outside.adopt(generic), combine_fn, xs) if generic else UNHANDLED
