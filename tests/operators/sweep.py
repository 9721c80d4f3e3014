"""Compiles the samples of PyTorch's OpInfo database and compares each with eager.

    python -m tests.operators.sweep [--dtype float32] [--backend lab] [--samples N] [--shard I/N] [NAME ...]

It prints a line for each operator that fails, then how many were generated, went to a library or fell back.
Importing the database freezes `torch.backends`, so this runs in a process of its own.
"""

import argparse
import random
import sys
import warnings
from collections import defaultdict
from contextlib import nullcontext

import torch
from torch.utils import _pytree as pytree

from tests.compiler.direct import compile_directly

# Their results are random, or are memory that nothing has written.
UNDETERMINED = (
    *("rand", "normal", "uniform", "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial"),
    *("empty", "new_empty", "resize", "svd_lowrank", "pca_lowrank", "nn.functional.rrelu", "nn.functional.fractional"),
)
OUTCOMES = ("generated", "library", "fallback", "eager", "failed")  # From best to worst.


def run_sample(info, sample, arguments):
    """The outcome of one sample, and a few words on it."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[n] for n in places]
    if any(tensor.layout != torch.strided for tensor in tensors):
        return "eager", "sparse"

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)], structure)
        return pytree.tree_leaves(info.op(first, *args, **kwargs))

    try:
        expected = call(*tensors)
    except Exception:
        return "generated", ""
    compiled = compile_directly(call, tensors, backend=arguments.backend, dynamic=arguments.dynamic)
    if compiled.errors:
        return "failed", compiled.errors[0]
    try:
        actual = compiled.run(*tensors)
        compare(actual, expected, lambda: call(*(x.double() if x.is_floating_point() else x for x in tensors)))
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    if compiled.notes or compiled.fallbacks:
        return ("eager", compiled.notes[0]) if compiled.notes else ("fallback", compiled.fallbacks[0])
    return ("library" if compiled.library_calls else "generated"), ""


def compare(actual, expected, precise):
    """As close to eager as `assert_close` asks, or else no further from float64's answer than twice eager's error."""
    for position, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(want, torch.Tensor):
            assert got == want, f"{got} is not {want}"
            continue
        steps = [[n for n, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in (got, want)]
        assert want.numel() == 0 or steps[0] == steps[1], f"strides are {got.stride()}, not {want.stride()}"
        try:
            torch.testing.assert_close(got, want, equal_nan=True)
        except AssertionError:
            if not want.is_floating_point() or (got.shape, got.dtype) != (want.shape, want.dtype):
                raise
            truth = precise()[position]
            finite = truth.isfinite() & want.isfinite()
            errors = [(x.double() - truth)[finite].norm() for x in (got, want)]
            if not errors[0] <= 2 * errors[1] or not torch.equal(got[~finite].nan_to_num(), want[~finite].nan_to_num()):
                raise


def is_random(info, sample):
    return "dropout" in info.name or any(key == "dropout_p" and value for key, value in sample.kwargs.items())


def run_operator(info, arguments):
    samples = [s for s in info.sample_inputs(arguments.device, arguments.dtype) if not is_random(info, s)]
    chosen = random.Random(0).sample(range(len(samples)), min(arguments.samples, len(samples)))
    results = [(*run_sample(info, samples[n], arguments), n) for n in chosen]
    return max(results, key=lambda result: OUTCOMES.index(result[0]), default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators to run, rather than all")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="lab")
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    parser.add_argument("--interpret", action="store_true", help="generate Triton, and run it in the interpreter")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="at most this many of each operator")
    parser.add_argument("--shard", default="0/1", help="I/N runs every Nth operator, starting at the Ith")
    parser.add_argument("--verbose", action="store_true", help="also say why each fallback is one")
    arguments = parser.parse_args()

    from torch.testing._internal.common_methods_invocations import op_db

    from tests.compiler.interpreter import interpreted_triton

    warnings.simplefilter("ignore")
    start, step = map(int, arguments.shard.split("/"))
    table = defaultdict(list)
    for info in op_db[start::step]:
        wanted = info.name in arguments.names or not (arguments.names or info.name.startswith(UNDETERMINED))
        if wanted and info.supports_dtype(arguments.dtype, arguments.device):
            with torch.no_grad(), interpreted_triton() if arguments.interpret else nullcontext():
                worst = run_operator(info, arguments)
            if worst:
                table[worst[0]].append(info.full_name)
                if worst[0] == "failed" or (arguments.verbose and worst[1]):
                    print(f"{worst[0]:9}{info.full_name} #{worst[2]}: {' '.join(worst[1].split())[:200]}", flush=True)
    print(", ".join(f"{len(table[outcome])} {outcome}" for outcome in OUTCOMES))
    return int(bool(table["failed"]))


if __name__ == "__main__":
    sys.exit(main())
