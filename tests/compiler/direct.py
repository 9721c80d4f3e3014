"""Hands a function of tensors straight to a back end, as a graph of one node, with no bytecode capture."""

import torch
from torch import fx

from compiler_lab.backends import compile_graph
from compiler_lab.ir.origin import Origin, Span
from compiler_lab.ir.symbolic import SizeEnv
from compiler_lab.options import Options
from compiler_lab.proxy import ProxyMode


def compile_directly(fn, inputs, dynamic=False, **options):
    """`fn` takes the tensors in `inputs` and returns a flat sequence."""
    origin = Origin((Span(fn.__code__.co_filename, fn.__code__.co_firstlineno),))
    mode, graph = ProxyMode(SizeEnv()), fx.Graph()
    placeholders = [graph.placeholder(f"x{n}") for n in range(len(inputs))]
    for node, tensor in zip(placeholders, inputs, strict=True):
        node.meta["example_value"] = mode.from_real(tensor, node.name, range(tensor.ndim) if dynamic else ())

    def whole(*args):
        return fn(*args)

    graph.output(graph.call_function(whole, tuple(placeholders)))
    for node in graph.nodes:
        node.meta["origin"] = origin
    return compile_graph(fx.GraphModule(torch.nn.Module(), graph), inputs, Options.parse(**options))
