"""Runs the fuzzer over many seeds, and prints each program that differs from eager, shrunk.

    python -m tests.operators.fuzz_many --count 20000 --jobs 16
    python -m tests.operators.fuzz_many --count 2000 --interpret
    python -m tests.operators.fuzz_many --count 2000 --device cuda
    python -m tests.operators.fuzz_many --count 2000 --sanitize

Programs run in worker processes, so one that crashes or hangs is a failure like any other, and the run goes on.
"""

import argparse
import faulthandler
import json
import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

BATCH = 250  # Programs for one worker. A kernel is never unloaded, and a process can map only so many.
PATIENCE = 600  # Seconds for one program, with its shrinking.
_GENERATING = "generating"  # Which runs only eager.
_RECORD = "\x1e"  # Starts a line that is meant for the parent. Anything else is what a crash has to say.


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of seeds, over all shards")
    parser.add_argument("--shard", default="1/1", metavar="K/N", help="run only the Kth of every N seeds")
    parser.add_argument("--jobs", type=int, default=1, help="the number of workers at once")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="lab")
    parser.add_argument("--interpret", action="store_true", help="generate Triton, and run it in the interpreter")
    parser.add_argument("--sanitize", action="store_true", help="build the C++ with GCC's AddressSanitizer")
    parser.add_argument("--rule", nargs="+", help="start every program with one of the openings for these rules")
    parser.add_argument("--whole", action="store_true", help="print a failure as it is, without shrinking it")
    parser.add_argument("--verbose", action="store_true", help="say what became of each program")
    parser.add_argument("--seeds", type=int, nargs="+", help=argparse.SUPPRESS)  # Makes this process a worker.
    flags = parser.parse_args()
    shard, _, shards = flags.shard.partition("/")
    if not (shard.isdigit() and shards.isdigit() and 1 <= int(shard) <= int(shards)) or flags.jobs < 1:
        parser.error("--shard takes K/N with K from 1 to N, and --jobs a number from 1.")
    return flags, list(range(flags.start, flags.start + flags.count))[int(shard) - 1 :: int(shards)]


def work(flags):
    from tests.operators import fuzz

    context = nullcontext
    if flags.interpret:
        from tests.support.interpreter import interpreted_triton as context
    motifs = [motif for motif in fuzz.MOTIFS if motif.rule in flags.rule] if flags.rule else [None]
    if not motifs:
        raise SystemExit(f"No opening is made for {' or '.join(flags.rule)}.")
    warnings.simplefilter("ignore")
    faulthandler.enable()
    with context():
        for seed in flags.seeds:
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
            tell(seed, None, _GENERATING)
            program = fuzz.generate(seed, flags.device, motifs[seed % len(motifs)])
            tell(seed, None, f"# Seed {seed}\n{program.source()}")
            outcome, why = fuzz.run(program, flags.backend)
            if outcome == "failed":
                whole = f"# Seed {seed}: {why}\n{program.source()}"
                why = whole if flags.whole else fuzz.describe(program, why, flags.backend)
            tell(seed, outcome, why)


def tell(*record):
    print(f"\n{_RECORD}{json.dumps(record)}", flush=True)


def supervise(seeds, environment, verbose):
    """The outcomes of these seeds. After a crash, a new worker takes the rest."""
    table = Counter()
    while seeds:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--seeds", *map(str, seeds)]
        pipes, running, said = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}, None, []
        with subprocess.Popen(command, env=environment, text=True, errors="replace", **pipes) as worker:
            for line in worker.stdout:
                if not line.startswith(_RECORD):
                    said.append(line)
                    continue
                (seed, outcome, running), said = json.loads(line[1:]), []
                if outcome:
                    table[outcome], seeds = table[outcome] + 1, seeds[1:]
                    if outcome == "failed" or verbose:
                        print(f"{running}\n" if outcome == "failed" else f"seed {seed} {outcome} {running[:160]}")
        if seeds and running is None:
            raise SystemExit(f"A worker could not start:\n{''.join(said)}")
        if seeds and running == _GENERATING:
            print(f"# Seed {seeds[0]} crashed eager itself, before anything was compiled:\n{''.join(said[:8])}")
            table["untried"], seeds = table["untried"] + 1, seeds[1:]
        elif seeds:
            print(f"{running}\n# The process ended with status {worker.returncode}:\n{''.join(said[:30])}")
            table["failed"], seeds = table["failed"] + 1, seeds[1:]
    return table


def with_sanitizer():
    """Python is not built with it, so its runtime is loaded first. It needs C++'s too, to follow exceptions."""
    compiler = os.environ.get("CXX") or "g++"
    asked = ([*shlex.split(compiler), f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    libraries = [subprocess.check_output(each, stdin=subprocess.DEVNULL, text=True).strip() for each in asked]
    if not all(map(os.path.isabs, libraries)):
        raise SystemExit(f"{compiler} has no AddressSanitizer. Use g++.")
    # The compiler itself is several times slower with the runtime loaded.
    return {
        "CXX": f"env -u LD_PRELOAD {compiler} -fsanitize=address -g",
        "LD_PRELOAD": ":".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
    }


def main():
    flags, seeds = parse()
    if flags.seeds:
        return work(flags)
    sys.stdout.reconfigure(line_buffering=True)
    batches = max(min(flags.jobs, len(seeds)), -(-len(seeds) // BATCH))
    with tempfile.TemporaryDirectory(prefix="compiler-lab-fuzz-") as cache, ThreadPoolExecutor(flags.jobs) as pool:
        # Two threads, so that the parallel loops are tested. They sleep when idle, since other workers need the cores.
        environment = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", **os.environ}
        environment |= {"COMPILER_LAB_CACHE_DIR": cache, **(with_sanitizer() if flags.sanitize else {})}
        tables = pool.map(lambda n: supervise(seeds[n::batches], environment, flags.verbose), range(batches))
        table = sum(tables, Counter())
    for outcome, count in table.most_common():
        print(f"{count:6} {outcome}")
    print(f"{table['failed']} of {table.total()} programs failed.")
    return int(table["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
