"""Replaying a graph on recorded inputs to time it. The user's tensors and random generators are left as found."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from compiler_lab.fuse.steps import Call, Group
from compiler_lab.fuse.work import Symbols, flops, traffic
from compiler_lab.ir.evaluate import symbol_sources
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.plan.instructions import Launch
from compiler_lab.runtime.clock import sample
from compiler_lab.runtime.executor import Executable
from compiler_lab.runtime.replay import generators_kept, replaying, safe_inputs


@dataclass(frozen=True)
class Timing:
    id: str  # A step of the fused graph, or "compiled" or "eager" for the whole graph.
    name: str
    kind: Literal["kernel", "library", "fallback", "graph"]
    median_us: float
    spread_us: float
    bytes: int = 0  # The fewest that it can move, at the sizes that were timed.
    flops: int = 0  # Zero where we do not know.
    unfused_bytes: int = 0  # For "compiled": what its kernels would move with fusion switched off.


def measure(compiled: CompiledGraph, inputs: Sequence[Any], backwards: float = 1.0) -> Iterator[Timing]:
    """Time each step, then the whole graph, compiled and eager. The caller may stop after any item.

    `backwards` is how many times the backward runs for each call. The whole graph's figures are those of a mean call.
    """
    executable = compiled.executable
    if executable is None:
        return
    # A kernel that writes over its operand is timed on its own results. Only floats are overwritten, so
    # no index goes out of range.
    device, copies = _device(executable), safe_inputs(inputs, executable.written)
    symbols, backward = symbols_in(executable, inputs), compiled.backward if backwards else None

    yield from _steps(executable, copies, device, symbols)
    if backward:
        with generators_kept(), executable.context():
            results = executable.run(*copies)
            tangents = [torch.ones_like(results[position]) for position in backward.tangents]
        yield from _steps(backward.executable, [*results[backward.passed], *tangents], device, symbols)
        del results, tangents

    moved, unfused = 0.0, 0
    for each, times in zip(compiled.executables[: 1 + bool(backward)], (1.0, backwards), strict=False):
        fused = each.plan.fused
        apart = fused.unfused() if fused.unfused else fused
        moved += times * sum(traffic(step, symbols) for step in _steps_of(each))
        unfused += sum(traffic(step, symbols) for step in apart.steps if isinstance(step, Group))
    for name, run in (("compiled", executable.whole), ("eager", executable.eager)):
        with replaying(executable.modes):
            both = partial(forward_and_backward, run, copies, executable.written)
            median, spread = sample_mean_call(partial(run, *copies), both, backwards if backward else 0.0, device)
        moves = (round(moved), 0, unfused) if name == "compiled" else ()
        yield Timing(name, name, "graph", median, spread, *moves)


def sample_mean_call(
    forward: Callable[[], Any], both: Callable[[], Any], backwards: float, device: torch.device
) -> tuple[float, float]:
    """The median and the spread of a call that has so many backwards on average."""
    weighted = [(weight, action) for weight, action in ((1 - backwards, forward), (backwards, both)) if weight]
    times = [(weight, *sample(action, device, cold=False)) for weight, action in weighted]
    return sum(weight * median for weight, median, _ in times), sum(abs(weight) * spread for weight, _, spread in times)


def symbols_in(executable: Executable, inputs: Sequence[Any]) -> Symbols:
    """What a graph's symbolic sizes are when it is called on `inputs`."""
    sources = symbol_sources(executable.plan.fused.graph.inputs).items()
    return {
        atom: inputs[at] if kind == "value" else getattr(inputs[at], kind)(dim) for atom, (at, kind, dim) in sources
    }


def _steps_of(executable: Executable) -> Iterator[Group | Call]:
    """Those that really run. A group that would copy memory onto itself is not launched."""
    return (work.group if isinstance(work, Launch) else work for work, _ in executable.program.work.values())


def _steps(executable: Executable, inputs: Sequence[Any], device: torch.device, symbols: Symbols) -> Iterator[Timing]:
    known: dict[Any, tuple[float, float]] = {}  # Repeated layers are timed once.
    steps = executable.steps(*inputs)
    while True:
        with generators_kept(), executable.context():
            if (found := next(steps, None)) is None:
                return
            work, action = found
            step, key = (work.group, work.kernel) if isinstance(work, Launch) else (work, _call_key(work))
            if key not in known:
                known[key] = sample(action, device)
        name, kind = (work.kernel.name, "kernel") if isinstance(work, Launch) else _describe(work)
        yield Timing(step.id, name, kind, *known[key], traffic(step, symbols), flops(step, symbols))  # type: ignore[arg-type]


def forward_and_backward(run: Callable[..., Sequence[Any]], inputs: Sequence[Any], written: Sequence[int]) -> None:
    """On leaves of our own, so that no gradient or hook of the user's is touched."""
    leaves = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in inputs]
    given = [x.clone() if position in written else x for position, x in enumerate(leaves)]
    outputs = [y for y in run(*given) if isinstance(y, torch.Tensor) and y.requires_grad]
    outputs = [y for y in outputs if y.numel() == 1] or outputs
    wanted = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    if outputs:
        torch.autograd.grad(outputs, wanted, [torch.ones_like(y) for y in outputs], allow_unused=True)


def threads_are_late() -> bool:
    """On a busy machine every parallel operation waits milliseconds for a thread, so steadily that it has no spread."""
    small = torch.zeros(1 << 17, dtype=torch.float32, device="cpu")  # Just enough to be shared among threads.
    return torch.get_num_threads() > 1 and sample(small.neg_, small.device)[0] > 1000


def device_name(device: CompiledGraph | torch.device) -> str:
    if isinstance(device, CompiledGraph):
        device = _device(device.executable) if device.executable else torch.device("cpu")
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    try:
        with open("/proc/cpuinfo") as lines:
            name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        name = platform.processor() or "CPU"
    return f"{name}, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"


def _device(executable: Executable) -> torch.device:
    devices = (buffer.type.device for buffer in executable.plan.fused.homes.values())
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def _describe(call: Call) -> tuple[str, str]:
    return call.node.op.name, "library" if call.node.op.library else "fallback"


def _call_key(call: Call) -> Any:
    constants = repr([value for value in call.node.args if not hasattr(value, "op")])
    return (
        call.node.op.name,
        constants,
        tuple(operand.type for operand in call.node.inputs),
        call.node.op.operand_strides,
    )
