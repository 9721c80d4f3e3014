"""Times capture beside TorchDynamo, both with `backend="eager"`: the first call of each model, and a later call.

    python -m benchmarks.capture_time ['hf/*' ...]

The two take turns in one process, each on a model of its own, after both have compiled something else, so
that neither pays for imports. Times are processor time on one thread, which other work disturbs little.
"""

from __future__ import annotations

import fnmatch
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import compiler_lab as lab
from benchmarks import results, tables
from benchmarks.timing import race
from compiler_lab.api import history_of
from tests.programs import zoo

COMPILERS: dict[str, Callable[..., Any]] = {"ours": lab.compile, "torch.compile": torch.compile}


def processor_seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeats):
        function()
    return (time.process_time() - start) / repeats


def first_calls(name: str) -> tuple[dict[str, float], int]:
    """Each compiler's first call, and the number of our graphs. Our result is checked against eager."""
    times, graphs = {}, 0
    for label, compiler in COMPILERS.items():
        model, args, kwargs = zoo.ZOO[name]()
        fast, returned = compiler(model, backend="eager"), []
        times[label] = processor_seconds(lambda: returned.append(fast(*args, **kwargs)))  # noqa: B023
        if label == "ours":
            history = history_of(fast)
            assert not history.errors, history.errors
            torch.testing.assert_close(zoo.tensors(returned[0]), zoo.tensors(model(*args, **kwargs)))
            graphs = sum(segment.fx is not None for segment in history.segments)
    torch.compiler.reset()
    return times, graphs


def call_costs(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], repeats: int) -> dict[str, float]:
    """What a call costs apart from its graph, in microseconds. The graph only hands back its first results."""

    def remembering(graph: Any, example_inputs: Any) -> Any:
        outputs = graph(*example_inputs)
        return lambda *inputs: outputs

    contenders = {label: compiler(function, backend=remembering) for label, compiler in COMPILERS.items()}
    turns = {
        label: partial(processor_seconds, partial(fn, *args, **kwargs), repeats) for label, fn in contenders.items()
    }
    return {label: taken * 1e6 for label, taken in race(turns, rounds=9).items()}


@torch.no_grad()
def main() -> None:
    parser = results.parser_for(__doc__, devices=("cpu",))
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of models, with wildcards")
    arguments = parser.parse_args()
    names = [name for name in zoo.ZOO if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns)]
    if not names:
        parser.error("No model has such a name. The names are in tests/programs/zoo.py.")
    torch.set_num_threads(1)
    run = results.start_run(parser, arguments)
    warnings.simplefilter("ignore")
    first_calls("other/dcgan")

    samples: dict[str, Any] = {"sin(x) + y": (lambda x, y: x.sin() + y, (torch.ones(4), torch.ones(4)), {}, 20_000)}
    samples |= {name: (*zoo.ZOO[name](), 200) for name in ("other/resnet18", "hf/BertForMaskedLM")}
    for name, sample in samples.items():
        figures = results.compared(f"capture/a later call of {name}", "microseconds", call_costs(*sample), run)
        tables.publish(figures, arguments.results)

    found = {}
    for name in names:
        found[name] = times, graphs = first_calls(name)
        print(
            f"{name:50}ours {times['ours']:.2f} s, theirs {times['torch.compile']:.2f} s, {graphs} graphs", flush=True
        )
    subset = results.departures(parser, arguments, "patterns")
    medians = {label: statistics.median(times[label] for times, _ in found.values()) for label in COMPILERS}
    whole: dict[str, float] = {"ours": sum(graphs == 1 for _, graphs in found.values()), "the whole zoo": len(names)}
    figures = results.compared(f"capture/the median first call{subset}", "seconds", medians, run)
    figures += results.compared(f"capture/captured as one graph{subset}", "models", whole, run)
    tables.publish(figures, arguments.results)


if __name__ == "__main__":
    main()
