"""The pass that runs a captured FX graph under the tracer.

y = torch.nn.functional.linear(x, w).relu_()   ->   t = aten.t(w); mm = aten.mm(x, t); y = aten.relu(mm)
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import fx

from compiler_lab.aten.modes import Modes, without_saved_tensor_hooks
from compiler_lab.aten.rewrites import attention, grouped_attention, written_attention
from compiler_lab.aten.rewrites.attention import MaskSimplifier
from compiler_lab.aten.rewrites.written_attention import Written
from compiler_lab.aten.tracer import Tracer, is_surely_pure, place_of, plain, type_of
from compiler_lab.ir.boundary import INPUT
from compiler_lab.ir.data_dependent import expect
from compiler_lab.ir.graph import Graph, Unsupported
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.proxy import DataDependent, NoMetadata, Proxy, composites

Fired = dict[tuple[fx.Node, str], str]  # By a node and a rule: the reason.

RULES = (attention.RULE, grouped_attention.RULE, written_attention.RULE)


def trace(
    module: fx.GraphModule, follow: Callable[[Tracer], Any], rules: Collection[str] = (), fired: Fired | None = None
) -> tuple[Graph, Any]:
    """A joint graph if anything needs a gradient.

    Those of the `RULES` that are in `rules` may rewrite attention, and `fired` is told where they do.
    """
    env = size_env_of(module)
    while True:
        known = len(env.replacements)
        traced = _trace_once(module, follow, env, rules, {} if fired is None else fired)
        if len(env.replacements) == known:  # Otherwise early nodes name a symbol that later ones have replaced.
            return traced


def size_env_of(module: fx.GraphModule) -> SizeEnv:
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        if isinstance(example, Proxy):
            return example.mode.env
        if isinstance(example, torch.SymInt):
            return example.node.env  # type: ignore[attr-defined, no-any-return]
    return SizeEnv()


def _trace_once(
    module: fx.GraphModule, follow: Callable[[Tracer], Any], env: SizeEnv, rules: Collection[str], fired: Fired
) -> tuple[Graph, Any]:
    *nodes, output = module.graph.nodes
    tracer = Tracer(env, nodes[0].meta["origin"], ())
    differentiator, simplifier = follow(tracer), MaskSimplifier(tracer)
    values: dict[fx.Node, Any] = {}
    writes_before: dict[fx.Node, int] = {}
    entry = Modes.current()
    with entry.restored(), without_saved_tensor_hooks(), torch.autograd.set_detect_anomaly(False):
        for node in nodes:
            tracer.origin, tracer.parents = node.meta["origin"], (f"fx:{node.name}",)
            differentiator.begin(node)
            if node.op == "placeholder":
                values[node] = differentiator.add_input(_add_input(tracer, node), node.meta["example_value"])
                continue
            if node.target is expect:  # The node that finds a size is given all that is assumed of it.
                continue
            tracer.to_find = list(node.meta.get("finds", ()))
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                args, kwargs = (), attention.by_name(args, kwargs)
                if attention.RULE in rules and (found := simplifier.simplified(kwargs)):
                    kwargs, fired[node, attention.RULE] = found
                if grouped_attention.RULE in rules and (named := _ungroup(tracer, node, kwargs, values, writes_before)):
                    kwargs, fired[node, grouped_attention.RULE] = named, grouped_attention.REASON
            writes_before[node] = len(tracer.writes)
            values[node] = _run(tracer, node, args, kwargs)
            written = written_attention.find(node) if written_attention.RULE in rules else None
            if written and (fused := _attend(tracer, written, values, node, writes_before[written.scores])) is not None:
                values[node], fired[node, written_attention.RULE] = fused, written_attention.REASON
        if Modes.current() != entry:
            raise Unsupported("it leaves the grad mode or autocast changed")
        outputs = list(fx.node.map_arg(output.args[0], values.__getitem__))
        tracer.graph.inference_outputs = _made_in_inference_mode(outputs)
        joint = differentiator.finish(outputs, values)
    return tracer.graph.finish(is_surely_pure), joint


def _made_in_inference_mode(outputs: list[Any]) -> list[int]:
    """The positions of those that would not be inference tensors if kernels made them where the graph is called."""
    made = {n: y for n, y in enumerate(outputs) if isinstance(y, Proxy) and not place_of(y).memory.source}
    if not torch.is_inference_mode_enabled():
        return [position for position, y in made.items() if y.is_inference()]
    if not all(y.is_inference() for y in made.values()):
        raise Unsupported("it leaves inference mode, and returns a tensor that was made outside it")
    return []


def _attend(tracer: Tracer, written: Written, values: dict[fx.Node, Any], last: fx.Node, writes_before: int) -> Any:
    """The steps that were written out have been traced already. Nothing will use them, so they are dropped later."""
    if _any_written(tracer, map(values.get, written.read_early), writes_before):
        return None
    with tracer:
        return written_attention.attend(written, lambda arg: values.get(arg, arg), values[last])


def _ungroup(
    tracer: Tracer, node: fx.Node, named: dict[str, Any], values: dict[fx.Node, Any], writes_before: dict[fx.Node, int]
) -> dict[str, Any] | None:
    copies = [attention.by_name(node.args, node.kwargs)[name] for name in ("key", "value")]
    sources = list(map(grouped_attention.repeated, copies))
    if None in sources:
        return None
    if _any_written(tracer, map(values.get, (*sources, *copies)), min(writes_before[x] for x in copies)):
        return None
    if any(values[a].requires_grad != values[b].requires_grad for a, b in zip(sources, copies, strict=True)):
        return None  # The grad mode has changed on the way.
    with tracer:
        return grouped_attention.ungrouped(named, sources, values.__getitem__)


def _any_written(tracer: Tracer, tensors: Iterable[Any], since: int) -> bool:
    memories = [place_of(x).memory for x in tensors if isinstance(x, Proxy)]
    return any(memory in memories for memory in tracer.writes[since:])


def _add_input(tracer: Tracer, node: fx.Node) -> Any:
    example = node.meta["example_value"]
    if not isinstance(example, torch.Tensor):
        if not isinstance(example, torch.SymInt):
            raise Unsupported(f"its input {node.name} is a {type(example).__name__}")
        return tracer.add_input(node.name, plain(example))
    with torch.inference_mode(False):
        return tracer.add_input(node.name, type_of(example))


def _run(tracer: Tracer, node: fx.Node, args: Any, kwargs: Any) -> Any:
    first_new = len(tracer.graph.nodes)
    try:
        with tracer, composites.keeping_sizes(node.target, args):
            if node.op == "call_method":
                result = getattr(args[0], node.target)(*args[1:], **kwargs)  # type: ignore[arg-type]
            else:
                result = node.target(*args, **kwargs)  # type: ignore[operator]
    except (DataDependent, NoMetadata) as error:
        raise Unsupported(f"the result of {error} is not known without running it") from error
    if tracer.origin.variable and isinstance(result, Proxy):
        value = place_of(result).value
        if value.op is not INPUT and value in tracer.graph.nodes[first_new:]:
            value.label = tracer.origin.variable
    return result
