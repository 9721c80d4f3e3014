"""Times capture beside TorchDynamo, both with `backend="eager"`: the first call of each model, and a later call.

    python -m benchmarks.capture_time ['hf/*' ...]

The two take turns in one process, each on a model of its own, after both have compiled something else, so
that neither pays for imports. Times are processor time on one thread, which other work disturbs little.
"""

from __future__ import annotations

import argparse
import fnmatch
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.programs import zoo

COMPILERS: dict[str, Callable[..., Any]] = {"lab": lab.compile, "torch": torch.compile}


def seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeats):
        function()
    return (time.process_time() - start) / repeats


def first_calls(name: str) -> tuple[dict[str, float], int]:
    """Each compiler's first call, and the number of our graphs. Our result is checked against eager."""
    times, graphs = {}, 0
    for label, compiler in COMPILERS.items():
        model, args, kwargs = zoo.ZOO[name]()
        fast, results = compiler(model, backend="eager"), []
        times[label] = seconds(lambda: results.append(fast(*args, **kwargs)))  # noqa: B023
        if label == "lab":
            history = history_of(fast)
            assert not history.errors, history.errors
            torch.testing.assert_close(zoo.tensors(results[0]), zoo.tensors(model(*args, **kwargs)))
            graphs = sum(segment.fx is not None for segment in history.segments)
    torch.compiler.reset()
    return times, graphs


def call_costs(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], repeats: int) -> dict[str, float]:
    """What a call costs apart from its graph, in microseconds. The graph only hands back its first results."""

    def remembering(graph: Any, example_inputs: Any) -> Any:
        results = graph(*example_inputs)
        return lambda *inputs: results

    contenders = {label: compiler(function, backend=remembering) for label, compiler in COMPILERS.items()}
    rounds: dict[str, list[float]] = {label: [] for label in contenders}
    for _ in range(8):
        for label, fast in contenders.items():
            rounds[label].append(seconds(lambda: fast(*args, **kwargs), repeats))  # noqa: B023
    return {label: statistics.median(times[1:]) * 1e6 for label, times in rounds.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of models, with wildcards")
    patterns = parser.parse_args().patterns
    names = [name for name in zoo.ZOO if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    if not names:
        parser.error("No model has such a name. The names are in tests/programs/zoo.py.")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    first_calls("other/dcgan")

    print(f"{'a later call, without its graph (µs)':50}{'lab':>9}{'torch':>9}")
    samples = {"sin(x) + y": (lambda x, y: x.sin() + y, (torch.ones(4), torch.ones(4)), {}, 20_000)}
    samples |= {name: (*zoo.ZOO[name](), 200) for name in ("other/resnet18", "hf/BertForMaskedLM")}
    for name, sample in samples.items():
        costs = call_costs(*sample)
        print(f"{name:50}{costs['lab']:9.1f}{costs['torch']:9.1f}", flush=True)

    print(f"\n{'the first call (s)':50}{'lab':>9}{'torch':>9}{'ratio':>9}{'graphs':>9}")
    rows = []
    for name in names:
        times, graphs = first_calls(name)
        rows.append((times["lab"], times["torch"], times["torch"] / times["lab"]))
        print(f"{name:50}{rows[-1][0]:9.2f}{rows[-1][1]:9.2f}{rows[-1][2]:9.1f}{graphs:9}", flush=True)
    medians = [statistics.median(column) for column in zip(*rows, strict=True)]
    print(f"{f'median of {len(rows)}':50}{medians[0]:9.2f}{medians[1]:9.2f}{medians[2]:9.1f}")


if __name__ == "__main__":
    main()
