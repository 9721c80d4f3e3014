"""One run of an FX graph on proxies. The tracer records its operators, and eager's autograd records their history."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from compiler_lab import internals
from compiler_lab.aten.derivatives import gradients, is_transformed
from compiler_lab.aten.libraries import is_pure
from compiler_lab.aten.modes import Modes, without_saved_tensor_hooks
from compiler_lab.aten.subclasses import is_wrapper
from compiler_lab.aten.traced_function import TracedFunction, traced_function
from compiler_lab.aten.tracer import Tracer, place_of, plain, type_of
from compiler_lab.aten.views import Memory
from compiler_lab.internals import OpOverload
from compiler_lab.ir.boundary import INPUT
from compiler_lab.ir.data_dependent import expect
from compiler_lab.ir.graph import Node, Unsupported
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.proxy import DataDependent, NoMetadata, Proxy, composites
from compiler_lab.proxy.tensor import Meta

Override = Callable[["Tape", fx.Node], Any]  # Gives an FX node's value in place of `Tape.run`.


class Tape:
    def __init__(self, module: fx.GraphModule, env: SizeEnv, overrides: Mapping[fx.Node, Override]) -> None:
        self.module, self.overrides, self.modes = module, overrides, Modes.current()
        *nodes, output = module.graph.nodes
        self._nodes = nodes
        self.tracer = Tracer(env, nodes[0].meta["origin"], ())
        self.values: dict[fx.Node, Any] = {}
        self.inputs: list[Any] = []
        self.histories: list[Any] = []  # Each input's `grad_fn` at the start.
        self.leaves: list[Tensor] = []  # One behind each input that needs a gradient.
        self.entries: dict[Any, int] = {}  # The node of autograd's through which each such input gets it.
        self.superseded: set[str] = (
            set()
        )  # The ids of the FX nodes whose work an override has done again in another way.
        self.functions: dict[fx.Node, TracedFunction] = {}
        self.checkpointed: dict[int, set[Memory]] = defaultdict(set)  # What each checkpoint reads.
        self._starts: list[int] = []  # The number of autograd's next node, as each FX node began.
        self._writes_before: dict[fx.Node, int] = {}
        self._replacements = len(env.replacements)
        with self.recording():
            for node in nodes:
                self._step(node)
            self.tracer.locate, self.tracer.memories_read = None, set()
            if Modes.current() != self.modes:
                raise Unsupported("it leaves the grad mode or autocast changed")
        self.outputs = list(fx.node.map_arg(output.args[0], self.values.__getitem__))
        self.tracer.graph.inference_outputs = _made_in_inference_mode(self.outputs)

    @property
    def is_stale(self) -> bool:
        """Whether a symbol has been replaced since it began, so that its early nodes may name that symbol."""
        return len(self.tracer.env.replacements) != self._replacements

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self.modes.restored(), without_saved_tensor_hooks(), torch.autograd.set_detect_anomaly(False):
            yield

    def _step(self, node: fx.Node) -> None:
        self.tracer.origin, self.tracer.parents = node.meta["origin"], (f"fx:{node.name}",)
        self._starts.append(internals.get_sequence_nr())
        self._writes_before[node] = len(self.tracer.writes)
        if node.op == "placeholder":
            self.values[node] = self._with_history(_add_input(self.tracer, node), node.meta["example_value"])
        elif node.target is not expect:  # The node that finds a size is given all that is assumed of it.
            self.tracer.to_find = list(node.meta.get("finds", ()))
            self.tracer.locate = partial(self._locate, node) if node.target is gradients else None
            self.tracer.memories_read = self.checkpointed[self.tracer.origin.checkpoint]
            override, first_new = self.overrides.get(node), len(self.tracer.graph.nodes)
            self.values[node] = override(self, node) if override else self.run(node, *self.arguments(node))
            for made in self.tracer.graph.nodes[first_new:] if "kept" in node.meta else ():
                if made.op in node.meta["kept"]:  # By the policy of a selective checkpoint.
                    made.origin = replace(made.origin, checkpoint=0)

    def _locate(self, node: fx.Node) -> tuple[Origin, tuple[str, ...]] | None:
        """A derivative that the forward takes is shown at its own line, under the name of what it differentiates."""
        if (running := internals.current_autograd_node()) is None:
            return None
        operation = self.maker_of(running).meta["origin"].operation.removesuffix("_backward")
        return replace(node.meta["origin"], operation=f"{operation}_backward"), (f"fx:{node.name}",)

    def arguments(self, node: fx.Node) -> Any:
        return fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)

    def run(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        tracer = self.tracer
        first_new = len(tracer.graph.nodes)
        try:
            with tracer, composites.keeping_sizes(node.target, (args, kwargs)):
                if node.op == "call_method":
                    result = getattr(args[0], node.target)(*args[1:], **kwargs)  # type: ignore[arg-type]
                else:
                    result = node.target(*args, **kwargs)  # type: ignore[operator]
        except (DataDependent, NoMetadata) as error:
            raise Unsupported(f"the result of {error} is not known without running it") from error
        is_replayable = hasattr(node.target, "materialises") and not is_transformed(self.module)
        is_replayable = is_replayable and not any(map(is_wrapper, args))
        if is_replayable and (traced := traced_function(tracer, node.target, args, first_new, result)):
            self.functions[node] = traced
        if tracer.origin.variable and isinstance(result, Proxy):
            value = place_of(result).value
            if value.op is not INPUT and value in tracer.graph.nodes[first_new:]:
                value.label = tracer.origin.variable
        return result

    def _with_history(self, value: Any, example: Any) -> Any:
        if isinstance(value, Proxy) and example.requires_grad:
            with torch.inference_mode(False), torch.enable_grad():
                if example.is_leaf:
                    self.leaves.append(value.requires_grad_())
                    above = _Computed.apply(value, [torch.empty(0, device="meta")])
                    entry = above.grad_fn.next_functions[0][0]
                else:  # It may be written to, which a leaf may not.
                    self.leaves.append(leaf := Proxy(Meta.of(value), self.tracer).requires_grad_())
                    entry = (value := _Computed.apply(leaf, [value])).grad_fn
            self.entries[entry] = len(self.inputs)
        self.inputs.append(value)
        self.histories.append(getattr(value, "grad_fn", None))
        return value

    def maker_of(self, grad_fn: Any) -> fx.Node:
        """The FX node that made one of autograd's nodes."""
        return self._nodes[max(bisect_right(self._starts, grad_fn._sequence_nr()) - 1, 0)]

    def was_written(self, nodes: Iterable[Any], since: fx.Node) -> bool:
        """Whether the memory of any of these has been written to since that node began."""
        memories = [place_of(x).memory for x in map(self.values.get, nodes) if isinstance(x, Proxy)]
        return any(memory in memories for memory in self.tracer.writes[self._writes_before[since] :])

    def may_drop(self, node: Node) -> bool:
        """If nothing uses it."""
        return is_pure(node) or (isinstance(node.op, OpOverload) and node.parents[0] in self.superseded)


class _Computed(torch.autograd.Function):
    """Gives a proxy a history, through which its gradient passes unchanged."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _add_input(tracer: Tracer, node: fx.Node) -> Any:
    example = node.meta["example_value"]
    if not isinstance(example, torch.Tensor):
        if not isinstance(example, torch.SymInt):
            raise Unsupported(f"its input {node.name} is a {type(example).__name__}")
        return tracer.add_input(node.name, plain(example))
    with torch.inference_mode(False):
        return tracer.add_input(node.name, type_of(example))


def _made_in_inference_mode(outputs: list[Any]) -> list[int]:
    """The positions of those that would not be inference tensors if kernels made them where the graph is called."""
    made = {n: y for n, y in enumerate(outputs) if isinstance(y, Proxy) and not place_of(y).memory.source}
    if not torch.is_inference_mode_enabled():
        return [position for position, y in made.items() if y.is_inference()]
    if not all(y.is_inference() for y in made.values()):
        raise Unsupported("it leaves inference mode, and returns a tensor that was made outside it")
    return []
