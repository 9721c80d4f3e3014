"""The named back ends, and the one door through which a captured graph reaches any of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from compiler_lab.options import MODES, OPTION_KEYS, TARGETS, Options, require_known
from compiler_lab.pipeline.compiled import CompiledGraph

if TYPE_CHECKING:
    from torch.fx import GraphModule

Backend = Callable[..., Callable[..., Any]]

# Each built-in back end is a choice among the pipeline's passes.
_BUILT_IN = {
    "lab": (
        "trace",
        "rewrite",
        "aten",
        "patterns",
        "prims",
        "slices",
        "chunks",
        "simplify",
        "freeze",
        "partition",
        "fuse",
        "loops",
        "tiles",
        "plan",
    ),
    "eager": (),
    "aot_eager": ("trace", "aten", "partition"),
    "prims": ("trace", "rewrite", "aten", "patterns", "prims", "partition"),
    "cudagraphs": ("trace", "aten", "partition"),  # Eager's kernels, recorded and replayed.
}
_RENAMED = {"aot_cudagraphs": "cudagraphs"}
_ALIASES = {"inductor": "lab"}
_registered: dict[str, Backend] = {}


def list_backends() -> list[str]:
    """The names that `backend=` accepts."""
    return [*_BUILT_IN, *_registered]


def register_backend(name: str, fn: Backend) -> None:
    """Make `backend=name` mean `fn(graph_module, example_inputs) -> callable`."""
    if not isinstance(name, str) or not callable(fn):
        raise TypeError("register_backend takes a name and a function of (graph_module, example_inputs).")
    if name in _BUILT_IN or name in _ALIASES:
        raise ValueError(f"{name!r} is a built-in back end. Choose another name.")
    _registered[name] = fn


def current_name(backend: str) -> str:
    """For the names of back ends that older versions of PyTorch had."""
    if isinstance(backend, str) and "nvfuser" in backend and backend not in _registered:
        raise ValueError(f"PyTorch has removed nvFuser, and the back end {backend!r} with it. Use 'inductor' instead.")
    return _RENAMED.get(backend, backend)


def check_backend(backend: str | Backend) -> None:
    if not callable(backend) and (backend := current_name(backend)) not in _ALIASES:
        require_known("back end", backend, list_backends())


def rule_names() -> list[str]:
    """The names that `options={"off": ...}` accepts."""
    from compiler_lab.pipeline.passes import RULES

    return list(RULES)


def parse_options(
    mode: str | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    backend: str | Callable[..., Any] = "lab",
    options: Mapping[str, Any] | None = None,
    target: str | None = None,
) -> Options:
    """Check what a user passed. An unknown name raises a `ValueError` that lists the valid ones."""
    options = options or {}
    for key in options:
        require_known("option", key, OPTION_KEYS)
    off = options.get("off", ())
    off = frozenset([off] if isinstance(off, str) else off)
    for rule in off:
        require_known("rule", rule, rule_names())
    if target is not None:
        require_known("target", target, TARGETS)
    if dynamic not in (None, True, False):
        raise ValueError(f"dynamic must be True, False or None, not {dynamic!r}.")
    budget = options.get("memory_budget", 1.0)
    if not isinstance(budget, int | float) or not 0 <= budget <= 1:
        raise ValueError(f"memory_budget must be a number from 0 to 1, not {budget!r}.")
    if not isinstance(freeze := options.get("freeze", False), bool):
        raise ValueError(f"freeze must be True or False, not {freeze!r}.")
    require_known("mode", mode or "default", MODES)
    check_backend(backend)
    backend = backend if callable(backend) else current_name(backend)
    return Options(mode or "default", dynamic, bool(fullgraph), backend, target, off, budget, freeze)


def compile_graph(graph: GraphModule, example_inputs: Sequence[Any], options: Options) -> CompiledGraph:
    """Hand `graph` to the chosen back end. Only a user's own back end can make this raise."""
    backend = options.backend
    if isinstance(backend, str):
        backend = _registered.get(backend) or _ALIASES.get(backend, backend)
    if callable(backend):
        return CompiledGraph(backend(graph, list(example_inputs)))
    if not _BUILT_IN[backend]:
        return CompiledGraph(graph.forward)
    from compiler_lab.pipeline.driver import compile_with_passes

    return compile_with_passes(_BUILT_IN[backend], graph, options)
