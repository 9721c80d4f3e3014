"""A captured graph as the rules see it, under either engine: operations, each with its work and its time in a step.

A kernel's replayed time is shared among the operations in it, by their work. Until a graph has been replayed, the time
that it took in the real run is shared in the same way.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

from compiler_lab.advice.following import Inputs
from compiler_lab.advice.syntax import is_own, own_span
from compiler_lab.capture.history import Segment
from compiler_lab.capture.interpreting.values import words
from compiler_lab.ir.origin import Origin, Span
from compiler_lab.proxy.tensor import tensors_in
from compiler_lab.report.document import Document, Measurement
from compiler_lab.report.lineage import FREE, Lineage

MATMULS = frozenset(words("linear matmul mm bmm mv dot addmm baddbmm addmv"))
CONVOLUTIONS = frozenset(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123")
PRODUCTS = MATMULS | CONVOLUTIONS | {"einsum", "scaled_dot_product_attention"}
VIEWS = FREE | {*words("getattr chunk flatten unflatten narrow movedim swapaxes expand_as view_as size numel dim")}
_CUBIC = re.compile(r"(linalg_)?(p?inv(erse)?|solve|lstsq|svd|eigh?|qr|cholesky|(s?log)?det|matrix_exp)")
_RANDOM = re.compile(r"rand\w*|\w*dropout\w*|bernoulli|normal|uniform|multinomial|poisson|exponential|gumbel_softmax")
_OPERATIONS_PER_BYTE = 8  # That take as long. It only weighs one operation against another.


@dataclass(eq=False)
class Operation:
    node: fx.Node
    name: str  # As the program calls it. Empty for an input.
    origin: Origin
    inputs: list[Operation]
    users: list[Operation] = field(default_factory=list)
    position: int | None = None  # Among the graph's inputs.
    bytes: int = 0
    flops: int = 0
    varies: bool = False  # From call to call, as far as can be told.
    forward: float = 0.0  # Seconds a step.
    backward: float = 0.0

    @property
    def value(self) -> Any:
        return self.node.meta.get("example_value")

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.value) if isinstance(self.value, Tensor) else ()

    @property
    def dtype(self) -> torch.dtype | None:
        return next((x.dtype for x in tensors_in(self.value)), None)

    @property
    def span(self) -> Span | None:
        return own_span(self.origin.stack)

    @property
    def modules(self) -> Iterator[str]:
        """The paths of those that it is inside, outermost first."""
        return accumulate(filter(None, self.origin.module.split(".")), "{}.{}".format)

    @property
    def is_own(self) -> bool:
        return is_own(self.origin.stack)

    @property
    def seconds(self) -> float:
        return self.forward + self.backward

    @property
    def weight(self) -> float:
        return self.bytes + self.flops / _OPERATIONS_PER_BYTE

    @property
    def is_view(self) -> bool:
        is_slice = self.name == "index" and not any(x.shape for x in self.inputs[1:])
        return self.name in VIEWS or is_slice

    @property
    def writes(self) -> bool:
        """To its first operand."""
        target = self.node.target if isinstance(self.node.target, str) else getattr(self.node.target, "__name__", "")
        return target.endswith("_") or target == "setitem" or (target == f"i{self.name}" and bool(self.name))

    @property
    def base(self) -> Operation:
        """What it is a view of, or else itself."""
        found = self
        while found.is_view and found.inputs:
            found = found.inputs[0]
        return found

    def operand(self, position: int) -> Operation | None:
        given = self.node.args[position : position + 1]
        return next((each for each in self.inputs if given and each.node is given[0]), None)


def shape_of(x: Tensor) -> tuple[int, ...]:
    """As it was compiled. Asking a symbolic size for its value would add a guard."""
    return () if x.is_nested else tuple(n if isinstance(n, int) else n.node.hint or 1 for n in x.shape)


class Graph:
    def __init__(self, index: int, segment: Segment, calls: float, seen: Inputs | None) -> None:
        assert segment.fx is not None
        self.index, self.segment, self.calls = index, segment, calls  # In a step.
        self.changed = seen.changed if seen else set[int]()
        self.is_weight = [isinstance(x, torch.nn.Parameter) for x in segment.inputs or ()]
        self.backwards = 0.0  # For each call.
        self.operations = _operations(segment.fx)
        self.inputs = [op for op in self.operations if op.position is not None]
        self.returned = [op for op in self.operations if any(user.op == "output" for user in op.node.users)]
        tensors = (x for op in self.operations for x in tensors_in(op.value))
        self.device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
        self.steps: list[tuple[Measurement, list[Operation]]] = []  # Once it has been replayed.
        self._doing: dict[str, list[Operation]] | None = None
        self.count_backwards(segment.backward_calls)

    @property
    def seconds(self) -> float:
        return seconds_of(self.operations)

    @property
    def needs_gradients(self) -> bool:
        return any(x.requires_grad for op in self.returned for x in tensors_in(op.value))

    def count_backwards(self, backward_calls: int) -> None:
        self.backwards = min(backward_calls / max(self.segment.calls, 1), 1.0)
        self._find_what_varies()

    def is_parameter(self, op: Operation) -> bool:
        return op.position is not None and any(self.is_weight[op.position : op.position + 1])

    def is_trained(self, op: Operation) -> bool:
        return self.backwards > 0 and getattr(op.value, "requires_grad", False)

    def data(self) -> list[Operation]:
        """The inputs that are not weights or constants: those that changed, or else those that the caller passed."""
        given = [op for op in self.inputs if isinstance(op.value, Tensor) and not self.is_parameter(op)]
        return [op for op in given if op.position in self.changed] or [op for op in given if self._is_passed(op)]

    def _is_passed(self, op: Operation) -> bool:
        code, label = self.segment.original, op.origin.variable
        names = {*code.co_varnames, *(code.co_names if code.co_name == "<module>" else ())}
        names.update(name for each in self.segment.inlined if self.segment.resumes for name in each.co_varnames)
        if dynamos := re.fullmatch(r"[lg]_(\w+)_", label):  # Which joins the parts of a path with underscores.
            return not re.search(r"(^|_)(self|buffers|modules)_", label) and (label[0] == "l" or dynamos[1] in names)
        root = re.split(r"[.\[]", label)[0]
        return not root.isidentifier() or (root in names and not (op.origin.module and "." in label))

    def _find_what_varies(self) -> None:
        data = set(self.data())
        for op in self.operations:
            is_given = op in data or op.position in self.changed or (op.position is not None and self.is_trained(op))
            op.varies = is_given or _draws(op) or any(each.varies for each in op.inputs)
            if op.writes and op.inputs:
                op.varies = op.varies or op.inputs[0].base.position is not None
                op.inputs[0].varies |= op.varies
                op.inputs[0].base.varies |= op.varies

    # Times.

    def take_replay(self, document: Document, measured: list[Measurement]) -> bool:
        """False if the graph has not been replayed to the end. The calling code's time is shared among its steps."""
        whole = next((each for each in measured if each.id == "compiled"), None)
        if whole is None:
            self.steps = []
            return False
        doing = self._doing = self._doing or self._operations_by_step(document)
        self.steps = [(each, doing.get(each.id, [])) for each in measured if each.kind != "graph"]
        if not any(ops for _, ops in self.steps):
            self.share_out(whole.median_us / 1e6 * self.calls, 0.0)
            return True
        in_steps = sum(self.seconds_in(step) for step, _ in self.steps)
        between = max(whole.median_us / 1e6 * self.calls - in_steps, 0.0) / len(self.steps)
        self.share_out(0.0, 0.0)
        for step, ops in self.steps:
            for op, share in shares(ops):
                seconds = (self.seconds_in(step) + between) * share
                if is_backward(step):
                    op.backward += seconds
                else:
                    op.forward += seconds
        return True

    def seconds_in(self, step: Measurement) -> float:
        return step.median_us / 1e6 * self.times(step)

    def times(self, step: Measurement) -> float:
        return self.calls * (self.backwards if is_backward(step) else 1.0)

    def share_out(self, forward: float, backward: float) -> None:
        for op, share in shares(self.operations):
            op.forward, op.backward = forward * share, backward * share

    def fill_in_backward(self, seconds: float) -> None:
        """One that ran in pieces is not replayed. Its real time is shared as the forward's is."""
        tracked = [op for op in self.operations if op.position is None and self.is_trained(op)]
        if forward := seconds_of(tracked):
            for op in tracked:
                op.backward = seconds * op.forward / forward

    def scale(self, factor: float) -> None:
        for op in self.operations:
            op.forward, op.backward = op.forward * factor, op.backward * factor

    def _operations_by_step(self, document: Document) -> dict[str, list[Operation]]:
        shown = document.segments[self.index].graph
        assert shown is not None
        lineage, doing = Lineage(document, shown), defaultdict[str, list[Operation]](list)
        for op in (op for op in self.operations if op.position is None):
            for step in {work.step for work in lineage.work_of(f"fx:{op.node.name}")}:
                doing[step].append(op)
        return doing


def is_backward(step: Measurement) -> bool:
    return step.id.startswith("backward")


def seconds_of(operations: Iterable[Operation]) -> float:
    return sum(op.seconds for op in operations)


def costliest(operations: Iterable[Operation]) -> Operation:
    return max(operations, key=lambda op: (op.seconds, op.weight))


def module_of(operations: list[Operation]) -> str:
    """The innermost module that has most of their time."""
    spent: dict[str, float] = defaultdict(float)
    for op in operations:
        for path in op.modules:
            spent[path] += op.seconds
    half = seconds_of(operations) / 2
    return max((path for path, seconds in spent.items() if seconds > half), key=len, default="")


def shares(operations: list[Operation]) -> Iterator[tuple[Operation, float]]:
    total = sum(op.weight for op in operations)
    return ((op, op.weight / total if total else 1 / len(operations)) for op in operations)


def _operations(module: fx.GraphModule) -> list[Operation]:
    made: dict[fx.Node, Operation] = {}
    for node in (node for node in module.graph.nodes if node.op != "output"):
        origin = node.meta.get("origin") or Origin(())
        is_call = node.op.startswith("call")
        op = Operation(node, origin.operation if is_call else "", origin, [made[x] for x in node.all_input_nodes])
        made[node] = op
        for each in op.inputs:
            each.users.append(op)
        if is_call and not op.is_view:
            _count_work(op)
    for position, op in enumerate(op for op in made.values() if op.node.op == "placeholder"):
        op.position = position
    return list(made.values())


def _count_work(op: Operation) -> None:
    results, operands = tensors_in(op.value), tensors_in([each.value for each in op.inputs])
    if op.name in ("embedding", "index", "index_select", "gather"):  # They read no more than they give.
        operands = results
    elif op.name == "index_put":
        results = operands = operands[1:]
    sizes = [(math.prod(shape_of(x)), x.dtype.itemsize) for x in (*results, *operands)]
    op.bytes = sum(count * size for count, size in sizes)
    op.flops = _flops(op) or max((count for count, _ in sizes), default=0)


def _flops(op: Operation) -> int:
    shapes, count = [each.shape for at in range(3) if (each := op.operand(at)) and each.shape], math.prod(op.shape)
    if op.name in MATMULS and len(shapes) > 1:
        return 2 * count * shapes[-2 if op.name.startswith(("add", "badd")) else 0][-1]
    if op.name in CONVOLUTIONS and len(shapes) > 1:
        return 2 * (math.prod(shapes[0]) if "transpose" in op.name else count) * math.prod(shapes[1][1:])
    if op.name == "scaled_dot_product_attention" and len(shapes) > 1:
        return (2 if op.node.kwargs.get("is_causal") else 4) * count * shapes[1][-2]
    if op.name == "einsum" and len(shapes) == 2 and isinstance(formula := op.node.args[0], str):
        terms = formula.replace(" ", "").partition("->")[0].split(",")
        pairs = (
            pair
            for term, shape in zip(terms, shapes, strict=False)
            for pair in zip(term[::-1], shape[::-1], strict=False)
        )
        return 2 * math.prod(dict(pairs).values())
    return math.prod(shapes[0]) * min(shapes[0][-2:]) if _CUBIC.fullmatch(op.name) and shapes else 0


def _draws(op: Operation) -> bool:
    """A dropout that is switched off does not."""
    is_off = "dropout" in op.name and (op.node.kwargs.get("training") is False or op.node.args[2:3] == (False,))
    return bool(_RANDOM.fullmatch(op.name)) and not is_off
