"""Every model of the zoo, through the default back end.

Run as a module, it prints what became of each: python -m tests.operators.test_zoo [PATTERN ...]
"""

import copy
import fnmatch
import sys
from collections import Counter
from unittest import mock

import pytest
import torch

import compiler_lab as lab
from tests.operators.compare import assert_matches, copies
from tests.programs import zoo

QUICK = {"hf/BertForMaskedLM", "other/unet", "other/nn_embedding_bag_recommender", "other/spatial_transformer"}
# The operators that may run eagerly inside a graph, by the model that needs them.
FALLBACKS = {}


def check(name):
    """The model's report, once its outputs have matched eager's."""
    model, args, kwargs = zoo.ZOO[name]()

    def precise():
        wide_args, wide_kwargs = copies((args, kwargs), precise=True)
        with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
            return zoo.tensors(copy.deepcopy(model).double()(*wide_args, **wide_kwargs))

    fast = lab.compile(model)
    with torch.no_grad():
        assert_matches(zoo.tensors(fast(*args, **kwargs)), zoo.tensors(model(*args, **kwargs)), precise)
    report = lab.report_of(fast)
    assert not report.errors, report.errors
    assert report.kernels or report.library_calls
    return report, [note for graph in graphs_of(fast) for note in graph.notes]


def graphs_of(fast):
    from compiler_lab.api import history_of

    return [segment.compiled for segment in history_of(fast).segments if segment.compiled]


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in zoo.ZOO])
def test_model(name):
    report, notes = check(name)
    assert {*report.fallbacks, *(["eager"] if notes else [])} <= FALLBACKS.get(name, set())


def main(patterns):
    table = Counter()
    for name in (name for name in zoo.ZOO if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)):
        try:
            report, notes = check(name)
            outcome, why = ("fallback" if report.fallbacks or notes else "no fallback"), {*report.fallbacks, *notes}
        except Exception as error:
            outcome, why = "failed", " ".join(f"{type(error).__name__}: {error}".split())[:400]
        table[outcome] += 1
        print(f"{outcome:12}{name} {why or ''}", flush=True)
    print(dict(table))
    return int(table["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
