"""The pass that runs a captured FX graph under the tracer.

y = torch.nn.functional.linear(x, w).relu_()   ->   t = aten.t(w); mm = aten.mm(x, t); y = aten.relu(mm)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from compiler_lab.autograd.modes import Modes
from compiler_lab.autograd.tracer import Tracer, place_of, plain, type_of
from compiler_lab.ir.boundary import INPUT
from compiler_lab.ir.graph import Graph, Unsupported
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.proxy import DataDependent, NoMetadata, Proxy
from compiler_lab.proxy.tensor import tensors_in


def trace(module: fx.GraphModule) -> Graph:
    env = size_env_of(module)
    while True:
        known = len(env.replacements)
        graph = _trace_once(module, env)
        if len(env.replacements) == known:  # Otherwise early nodes name a symbol that later ones have replaced.
            return graph


def size_env_of(module: fx.GraphModule) -> SizeEnv:
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        if isinstance(example, Proxy):
            return example.mode.env
        if isinstance(example, torch.SymInt):
            return example.node.env  # type: ignore[attr-defined, no-any-return]
    return SizeEnv()


def _trace_once(module: fx.GraphModule, env: SizeEnv) -> Graph:
    *nodes, output = module.graph.nodes
    tracer = Tracer(env, nodes[0].meta["origin"], ())
    values: dict[fx.Node, Any] = {}
    entry = Modes.current()
    try:
        for node in nodes:
            tracer.origin, tracer.parents = node.meta["origin"], (f"fx:{node.name}",)
            values[node] = _add_input(tracer, node) if node.op == "placeholder" else _run(tracer, node, values)
        if Modes.current() != entry:
            raise Unsupported("it leaves the grad mode or autocast changed")
    finally:
        entry.restore()
    outputs = list(fx.node.map_arg(output.args[0], values.__getitem__))
    inputs = [values[node] for node in nodes if node.op == "placeholder"]
    _refuse_autograd(tensors_in(inputs), tensors_in(outputs))
    return tracer.finish(outputs)


def _add_input(tracer: Tracer, node: fx.Node) -> Any:
    example = node.meta["example_value"]
    if not isinstance(example, torch.Tensor):
        if not isinstance(example, torch.SymInt):
            raise Unsupported(f"its input {node.name} is a {type(example).__name__}")
        return tracer.add_input(node.name, plain(example))
    with torch.inference_mode(False):
        return tracer.add_input(node.name, type_of(example)).requires_grad_(example.requires_grad)


def _run(tracer: Tracer, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    first_new = len(tracer.graph.nodes)
    try:
        with tracer:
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


def _refuse_autograd(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    made = [tensor for tensor in outputs if not any(tensor is given for given in inputs)]
    if any(tensor.requires_grad for tensor in made) or any(tensor.grad_fn for tensor in inputs):
        raise Unsupported("it needs gradients. Call it under torch.no_grad() to compile it")
    if any(tensor.is_inference() and not torch.is_inference_mode_enabled() for tensor in made):
        raise Unsupported("it returns a tensor made in inference mode")
