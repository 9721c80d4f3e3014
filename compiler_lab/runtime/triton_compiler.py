"""From a kernel's source to its machine code. All use of Triton's own API is here.

Triton holds Python's lock for nearly half of a compile, so threads gain little. Many kernels are instead shared among
processes that run this file. It imports neither PyTorch nor the rest of Compiler Lab, so that they start quickly.
"""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import os
import pickle
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

Order: TypeAlias = dict[str, Any]  # The arguments of `build`.
Built: TypeAlias = tuple[bytes, dict[str, Any]]  # The machine code, and what else there is to know of it.

_STAGES = ("ttir", "ttgir", "ptx")
_MOST_WORKERS = 12
_INTERPRET = "TRITON_INTERPRET"
_has_built = threading.Event()  # In this process.
# LLVM narrows some index arithmetic to pairs of 16-bit integers, and ptxas 12.8 and 12.9 may then drop a constant
# operand. So each such instruction is written as two.
_PACKED = re.compile(r"\b(add|min|max)\.([su]16)x2\s+(%\w+), ([-%\w]+), ([-%\w]+);")
_BY_HALVES = (
    r"{ .reg .b16 a<2>, b<2>; .reg .b32 whole; mov.b32 whole, \4; mov.b32 {a0, a1}, whole; mov.b32 whole, \5; "
    r"mov.b32 {b0, b1}, whole; \1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)
# The tensor cores of sm_90 find an operand by a descriptor: a 14-bit address, widened, plus a constant. ptxas 12.8 may
# drop the widened address and add the constant to registers that hold anything. So the halves are made apart.
_WIDENED = re.compile(r"cvt\.u64\.u32\s+(%rd\d+), %r\d+;")
_DESCRIPTOR = re.compile(r"\b(add\.s|or\.b)64\s+(%rd\d+), (%rd\d+), (-?\d{18,});")
# Before 13.3, it may also give an operand's registers to another value while a product still reads them
# (triton-lang/triton#11781). So none whose operand is in registers is left running by the wait that follows it.
_LEFT_RUNNING = re.compile(r"(wgmma\.mma_async\S* \{[^}]*\}, \{.*?wgmma\.wait_group\S*) \d+;", re.DOTALL)
# To save registers, ptxas 12.8 computes a thread's addresses again, and may do so from a register that it has since
# overwritten. That was seen in a small product with many narrow loads, so such a kernel may have all the registers.
_MANY_NARROW_LOADS = 32
_THREADS = re.compile(r"^\.(reqntid|maxntid) .*", re.MULTILINE)
# From sm_90 on, a CUDA graph may start a kernel while the one before still runs. It lets the next start too, and waits
# where its source says, or else before its first branch or use of memory. Under an ordinary launch both do nothing.
_FIRST_USE = re.compile(r"^.*(\b(ld(?!\.param)|st|atom|red|cp|bra|call|ret)[.; \t]|\$L__BB)", re.MULTILINE)
_LET_START, _WAIT = "griddepcontrol.launch_dependents;", "griddepcontrol.wait;"


def _waiting_its_turn(ptx: str) -> str:
    first = _FIRST_USE.search(ptx, ptx.index("{", ptx.index(".entry ")))
    assert first is not None
    added = f"\t{_LET_START}\n" + f"\t{_WAIT}\n" * (_WAIT not in ptx)
    return ptx[: first.start()] + added + ptx[first.start() :]


def _without_traps(ptx: str) -> str:
    used = set(re.findall(r"%rd\d+", " ".join(re.findall(r"wgmma\.mma_async.*", ptx))))
    widened = set(_WIDENED.findall(ptx))
    if "mma.sync" in ptx and len(re.findall(r"ld\.global\.b(8|16)\b", ptx)) >= _MANY_NARROW_LOADS:
        ptx = _THREADS.sub(r"\g<0>\n.minnctapersm 1", ptx)

    def by_halves(match: re.Match[str]) -> str:
        how, result, address, constant = match.groups()
        if result not in used or address not in widened:
            return match[0]
        high, low = divmod(int(constant) % (1 << 64), 1 << 32)
        first = f"cvt.u32.u64 low, {address}; {how}32 low, low, {low}; mov.b32 high, {high};"
        return f"{{ .reg .b32 low, high; {first} mov.b64 {result}, {{low, high}}; }}"

    return _DESCRIPTOR.sub(by_halves, _PACKED.sub(_BY_HALVES, _LEFT_RUNNING.sub(r"\1 0;", ptx)))


def build(
    name: str, source: str, signature: tuple[str, ...], options: dict[str, Any], target: str, aligned: bool
) -> Built:
    import triton
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget

    function = load(name, source, {})
    hints = {(n,): [["tt.divisibility", 16]] for n, type_ in enumerate(signature) if aligned and type_.startswith("*")}
    parsed = triton.compiler.ASTSource(function, dict(zip(function.arg_names, signature, strict=True)), attrs=hints)
    gpu = GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
    backend, context, stages = triton.compiler.make_backend(gpu), ir.context(), dict[str, Any]()
    settings = backend.parse_options(options)
    backend.add_stages(stages, settings, parsed.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = parsed.make_ir(
        gpu, settings, backend.get_codegen_implementation(settings), backend.get_module_map(), context
    )
    facts, code = {"target": gpu, **vars(settings)}, dict[str, str]()
    for stage, run in stages.items():  # As `triton.compile` does, which would assemble the PTX as it is.
        module = run(module, facts)
        if stage == "ptx":
            module = _without_traps(_waiting_its_turn(module) if gpu.arch >= 90 else module)
        code |= {stage: str(module)} if stage in _STAGES else {}
    _has_built.set()
    declaration = re.search(r"\.entry \w+\((.*?)\)", code["ptx"], re.DOTALL)
    assert declaration is not None
    return module, {
        "shared_bytes": facts["shared"],
        "workspace_bytes": facts["global_scratch_size"],
        "parameters": declaration[1].count(".param"),
        "assembly": {stage: _without_locations(code[stage]) for stage in _STAGES},
    }


def build_all(orders: list[Order]) -> list[Built]:
    """What a worker or a thread fails to build is built here, so that any error is raised whole."""
    cores = min(_cores(), _MOST_WORKERS)
    # Starting a worker takes as long as three kernels, and so does Triton's first use in this process.
    workers = min(cores, len(orders) // 2) if cores > 2 and len(orders) >= (10 if _has_built.is_set() else 4) else 0
    if orders and os.environ.get(_INTERPRET, "0") != "0":  # Triton then compiles nothing in this process.
        workers = max(workers, 1)
    done: dict[int, Built | None] = {}
    with ThreadPoolExecutor(cores) as pool:
        shares = [range(first, len(orders), workers) for first in range(workers)]
        for share, built in zip(shares, pool.map(lambda x: _by_a_worker([orders[n] for n in x]), shares), strict=True):
            done.update(zip(share, built, strict=False))
        left = [n for n in range(len(orders)) if n not in done]
        for batch in (left[:1], left[1:]):  # The first sets Triton up.
            done.update(zip(batch, pool.map(lambda n: _by_a_thread(orders[n]), batch), strict=True))
    return [done[n] or build(**order) for n, order in enumerate(orders)]


def _cores() -> int:
    """Those that are idle. On a busy machine, starting workers only adds to the work."""
    total = os.cpu_count() or 1
    try:
        with open("/proc/loadavg", encoding="ascii") as load:
            others = int(load.read().split()[3].partition("/")[0]) - 1
        return max(min(len(os.sched_getaffinity(0)), total - others), min(total, 2))
    except (OSError, ValueError, IndexError, AttributeError):
        return total


def _by_a_thread(order: Order) -> Built | None:
    """Before Python 3.11.8, threads in `ast.parse` can fail each other, and Triton may wrap that error in its own."""
    try:
        return build(**order)
    except Exception:
        return None


def _by_a_worker(orders: list[Order]) -> list[Built]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), _INTERPRET: "0"}
    try:
        command = [sys.executable, "-P", __file__]
        done = subprocess.run(command, input=pickle.dumps(orders), env=environment, capture_output=True, check=True)
        return pickle.loads(done.stdout)  # type: ignore[no-any-return]
    except (OSError, subprocess.CalledProcessError, pickle.UnpicklingError, EOFError):
        return []


def load(name: str, source: str, namespace: dict[str, Any]) -> Any:
    """Execute a kernel's source. Triton reads the text back through `linecache`."""
    filename = f"<triton {hashlib.sha256(source.encode(errors='replace')).hexdigest()[:32]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace["__name__"] = "generated"
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace[name]


def _without_locations(text: str) -> str:
    """Drop the debugging records. They are half the text, and name folders of this machine.

    What is left of them is a comment, `// line 12`, wherever the code turns to another line of the kernel's source.
    """
    records = dict(re.findall(r"^(#loc\d*) = (.*)", text, flags=re.M))

    def line_of(record: str) -> int:
        """Of a call that was inlined, the outermost caller comes last. Zero stands for no line."""
        found = re.findall(r'<triton \w+>"?:(\d+)|(#loc\d*)', record)
        lines = (int(line) if line else line_of(records.get(alias, "")) for line, alias in reversed(found))
        return next(filter(None, lines), 0)

    kept, line, said, is_inline = [], 0, 0, False
    for row in text.partition("\t.section\t.debug")[0].splitlines():
        # The records in inline assembly count its own lines, as if they were the kernel's.
        is_inline = "// begin inline asm" in row or (is_inline and "// end inline asm" not in row)
        # A function of Triton's library is counted with the line that called it, whose record came just before.
        if not is_inline and "inlined_at" not in row and re.search(r"^\s*\.loc\s| loc\(", row):
            line = line_of(row)
        if not re.match(r"#loc|\s*\.(loc|file)\s|\$L__(tmp|func)\w*:$", row):
            kept += [f"// line {line}"] * (line != said)
            kept.append(re.sub(r" loc\((?:[^()]|\([^()]*\))*\)", "", row))
            said = line
        if " loc(" in row:  # MLIR's records are for one row, and those of PTX hold until the next.
            line = 0
    return "".join(f"{row}\n" for row in kept)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        results = [build(**order) for order in pickle.load(sys.stdin.buffer)]
    sys.stdout.buffer.write(pickle.dumps(results))
    sys.stdout.flush()
    os._exit(0)  # Tidying up would take a tenth of a second.
