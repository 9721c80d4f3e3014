"""`torch.compile(model, backend="compiler_lab")`: Dynamo's graphs through our stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from compiler_lab import api


def dynamo_backend(graph: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """A graph module is Python too, so our capture reads it, and finds its own sizes and origins."""
    return api.compile(graph, mode=settings.get("mode", "default"), options=settings.get("options"))  # type: ignore[no-any-return]
