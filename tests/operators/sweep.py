"""Compiles the samples of PyTorch's OpInfo database with `lab.compile`, and compares each with eager.

    python -m tests.operators.sweep [--dtype float32] [--gradients] [--under vmap] [--samples N] [NAME ...]

An entry counts under the worst outcome of its samples. Each one that fails is printed, and then the table.
Under a transform, one that eager itself raises for is counted apart, as refused.
Importing the database freezes `torch.backends`, so this runs in a process of its own.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from contextlib import nullcontext

import torch

import compiler_lab as lab
from compiler_lab.aten.libraries import LIBRARIES
from tests.operators import extremes
from tests.operators.compare import OUTCOMES, assert_matches, attempt, brief, copies, gradients, outcome_of, tensors_in
from tests.operators.exceptions import EXCEPTIONS, is_excused, is_undetermined
from tests.operators.transforms import TRANSFORMS


def run_sample(name, op, sample, arguments, determined=True):
    """The outcome of one sample, and a few words on it."""

    def plain_call(first, args, kwargs):
        return op(first, *args, **kwargs)

    call = TRANSFORMS[arguments.under](plain_call) if arguments.under else plain_call

    def results(fn, precise=False):
        """What `fn` returns and what it leaves in its arguments, or else their gradients."""
        given = copies((sample.input, sample.args, sample.kwargs), precise)
        returned = fn(*given)
        if arguments.gradients:
            return gradients(sample.output_process_fn_grad(returned), given)
        found = [returned, tensors_in(given)]
        return found if determined else [(x.shape, x.dtype) for x in tensors_in(found)]

    fast = lab.compile(call, backend=arguments.backend, dynamic=arguments.dynamic)
    expected, actual = attempt(results, call), attempt(results, fast)
    try:
        assert_matches(actual, expected, lambda: results(call, precise=True))
    except Exception as error:
        return "failed", brief(error)
    if arguments.inputs == "extreme" and determined and _is_our_arithmetic(fast):
        given, after = (sample.input, sample.args, sample.kwargs), sample.output_process_fn_grad
        found = extremes.faults(fast, call, given, arguments.dtype, arguments.gradients, after)
        setting = arguments.gradients, arguments.interpret
        if found := {fill: how for fill, how in found.items() if not is_excused(name, fill, *setting)}:
            (fill, how), *others = found.items()
            return "failed", f"{fill}: {how}" + f" And: {', '.join(fill for fill, _ in others)}" * bool(others)
    outcome = outcome_of(fast)
    if isinstance(expected, Exception) and outcome[0] != "failed":
        return ("refused" if arguments.under else "generated"), ""
    return outcome


def _is_our_arithmetic(fast):
    """LAPACK may never return from a NaN, and what runs eagerly cannot differ."""
    report = lab.report_of(fast)
    lapack = next(library for library in LIBRARIES if library.name == "linear algebra").operators.split()
    calls_lapack = any(name.split(".")[1] in lapack for name in report.library_calls)
    return bool(report.kernels) and not report.fallbacks and not report.breaks and not calls_lapack


def samples_of(info, arguments):
    torch.manual_seed(0)
    if arguments.inputs == "errors":
        return [error.sample_input for error in info.error_inputs(arguments.device)] if info.error_inputs_func else []
    make = info.reference_inputs if arguments.inputs == "reference" else info.sample_inputs
    samples = list(make(arguments.device, arguments.dtype, requires_grad=arguments.gradients))
    if arguments.inputs == "channels-last":
        return [sample.transform(channels_last) for sample in samples]
    if arguments.inputs == "extreme":  # The larger half, since a reduction of one element has no arithmetic.
        return sorted(samples, key=lambda x: -sum(y.numel() for y in tensors_in(x.input)))[: (len(samples) + 1) // 2]
    if arguments.inputs == "strided":
        dense = [x for x in samples if all(y.layout == torch.strided for y in tensors_in((x.input, x.args, x.kwargs)))]
        return [sample.noncontiguous() for sample in dense]
    return samples


def channels_last(x):
    """The second dimension innermost, which for a matrix is how it is already, so that one is transposed."""
    if not isinstance(x, torch.Tensor) or x.ndim < 2 or x.layout != torch.strided:
        return x
    dim = min(x.ndim - 2, 1)
    return x.detach().movedim(dim, -1).contiguous().movedim(-1, dim).requires_grad_(x.requires_grad)


def run_entry(info, arguments):
    """The worst outcome of its samples, why, and that sample's number. None if it has no samples."""
    samples = samples_of(info, arguments)
    rng = random.Random(f"{arguments.seed} {info.full_name}")
    results = []
    for number in sorted(rng.sample(range(len(samples)), min(arguments.samples, len(samples)))):
        determined = not is_undetermined(info.name, samples[number])
        if determined or not (arguments.gradients or arguments.under == "jvp"):
            results.append((*run_sample(info.name, info.op, samples[number], arguments, determined), number))
    return max(results, key=lambda result: ("refused", *OUTCOMES).index(result[0]), default=None)


def entries(arguments):
    from torch.testing._internal import common_methods_invocations as database

    # Some entries seed the generator around their operator, which would be a graph break of the test's own making.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

    def is_wanted(info):
        if arguments.names and info.name not in arguments.names and info.full_name not in arguments.names:
            return False
        if arguments.gradients:
            return info.supports_autograd and arguments.dtype in info.supported_backward_dtypes(arguments.device)
        return info.supports_dtype(arguments.dtype, arguments.device)

    start, step = map(int, arguments.shard.split("/"))
    return [info for info in database.op_db[start::step] if is_wanted(info)]


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="entries to run, rather than all")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="lab")
    kinds = ["samples", "strided", "channels-last", "reference", "errors", "extreme"]
    parser.add_argument("--inputs", choices=kinds, default="samples", help="extreme refills each as extremes.py does")
    parser.add_argument("--gradients", action="store_true", help="compare the gradients of the inputs")
    parser.add_argument("--under", choices=TRANSFORMS, help="a transform to apply inside the compiled function")
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    parser.add_argument("--interpret", action="store_true", help="generate Triton, and run it in the interpreter")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="at most this many of each entry")
    parser.add_argument("--seed", type=int, default=0, help="which ones")
    parser.add_argument("--shard", default="0/1", help="I/N runs every Nth entry, starting at the Ith")
    parser.add_argument("--verbose", action="store_true", help="also say why each fallback is one")
    arguments = parser.parse_args(argv)
    arguments.gradients |= arguments.under == "derivative"
    return arguments


def main():
    arguments, table, context = parse(), Counter(), nullcontext
    if arguments.interpret:
        from tests.support.interpreter import interpreted_triton as context
    chosen = entries(arguments)
    warnings.simplefilter("ignore")
    for info in chosen:
        with torch.set_grad_enabled(arguments.gradients), context():
            worst = run_entry(info, arguments)
        if worst:
            outcome, why, number = worst
            if outcome == "failed" and (info.full_name, arguments.inputs) in EXCEPTIONS:
                outcome = "excepted"
            table[outcome] += 1
            if outcome == "failed" or (arguments.verbose and outcome not in ("generated", "library", "refused")):
                print(f"{outcome:9}{info.full_name} #{number}: {' '.join(why.split())[:400]}", flush=True)
    for outcome in (*OUTCOMES, "excepted", *["refused"] * bool(arguments.under)):
        print(f"{table[outcome]:5} {outcome}")
    return int(table["failed"] > 0 or not table)


if __name__ == "__main__":
    sys.exit(main())
