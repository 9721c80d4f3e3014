"""Where we listen inside Dynamo, AOTAutograd and Inductor.

A tap stands in for one private function while a session is open, calls it, and writes down what went by. A fault in
the writing never reaches the compiler: it becomes an error in the report.
"""

from __future__ import annotations

import logging
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch._C._dynamo import eval_frame
from torch._dynamo import exc
from torch._dynamo.types import ConvertFrameReturn
from torch._guards import CompileContext

from compiler_lab import progress
from compiler_lab.advice import following
from compiler_lab.capture.history import Recompile, Segment
from compiler_lab.ir.origin import Span
from compiler_lab.report.backward_callers import watch_backward
from compiler_lab.stock import dynamo, inductor, messages
from compiler_lab.stock.frames import Frame
from compiler_lab.stock.graphs import Lineage, callers_of, resumed_at
from compiler_lab.stock.isolation import root_of
from compiler_lab.stock.replay import Generated, Inputs, StockGraph
from compiler_lab.stock.session import Session

_GRAPHS = {  # What the structured log calls a graph: its stage, its heading, and the variable that holds it.
    "aot_inference_graph": ("aten", "", "fw_module"),
    "aot_joint_graph": ("aten", "", "fx_g"),
    "aot_forward_graph": ("partition", "Forward", "fw_module"),
    "aot_backward_graph": ("partition", "Backward", "bw_module"),
}


@contextmanager
def listening(session: Session) -> Iterator[None]:
    with ExitStack() as undo:
        for what, (module, path, tap) in TAPS.items():
            try:
                owner: Any = import_module(module)
                *owners, name = path.split(".")
                for part in owners:
                    owner = getattr(owner, part)
                original = vars(owner)[name]
            except (ImportError, AttributeError, KeyError):
                session.missing.add(what)
                session.history.note(f"Unavailable: torch {torch.__version__} does not reveal {what}.")
            else:
                setattr(owner, name, _standing_in(session, original, tap))
                undo.callback(setattr, owner, name, original)
        log, handler = logging.getLogger("torch.__trace"), _StructuredLog(session)
        log.addHandler(handler)
        undo.callback(log.removeHandler, handler)
        yield


def _standing_in(session: Session, original: Callable[..., Any], tap: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if Session.current() is not session:
            return original(*args, **kwargs)
        return tap(session, original, *args, **kwargs)

    return stand_in


@contextmanager
def _writing(frame: Frame, what: str) -> Iterator[None]:
    """The time that it takes is ours, and is not counted as the compiler's."""
    started = time.perf_counter()
    try:
        yield
    except Exception as error:
        frame.history.fail(f"Compiler Lab could not read {what} from torch {torch.__version__}: {error!r}")
    finally:
        frame.since += time.perf_counter() - started


@contextmanager
def _settings(session: Session) -> Iterator[None]:
    """A hit in either cache would skip the stages. The caches of built C++ and Triton stay on.

    They are set around each compile, since a backward's thread and a cell with `await` each have their own.
    """
    settings: list[tuple[Any, str, object]] = [
        (torch._inductor.config, "fx_graph_cache", False),
        (torch._inductor.config, "fx_graph_remote_cache", False),
        (torch._inductor.config, "trace.provenance_tracking_level", 1),
        (torch._functorch.config, "enable_autograd_cache", False),
        (torch._functorch.config, "enable_remote_autograd_cache", False),
    ]
    if session.backward_ahead:
        settings.append((torch._functorch.config, "force_non_lazy_backward_lowering", True))
    with ExitStack() as undo:
        for config, name, value in settings:
            if name in config._config:
                undo.enter_context(config.patch(name, value))
        if session.caller[1]:
            _quieten(undo)
        yield


def _quieten(undo: ExitStack) -> None:
    """PyTorch warns of breaks and failures. The report has those, and a cell prints what it would without us."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        for handler in getattr(logger, "handlers", ()) if name.partition(".")[0] == "torch" else ():
            handler.addFilter(quiet := lambda record: record.levelno < logging.WARNING)
            undo.callback(handler.removeFilter, quiet)


def _frame(session: Session) -> Frame | None:
    return session.by_id.get(str(CompileContext.current_compile_id()))


def _local(name: str) -> Any:
    """A variable of the nearest caller that has one of this name."""
    frame: Any = sys._getframe(1)
    for _ in range(12):
        if frame := frame and frame.f_back:
            variables = frame.f_code.co_varnames + frame.f_code.co_cellvars
            if name in variables and name in frame.f_locals:
                return frame.f_locals[name]
    return None


# Dynamo.


def _compile_frame(session: Session, original: Any, code: CodeType, namespace: Any, *args: Any, **kwargs: Any) -> Any:
    (history, ours), root = session.caller, root_of(code)
    line = resumed_at(code.co_name)[1]
    name = root.co_qualname if line is None else f"{root.co_qualname}, resumed at line {line}"
    segment = Segment(name, code, code, [], calls=1)
    if line is not None:
        earlier = (other.segment.ends_in for other in reversed(history.frames) if other.root is root)
        segment.resumes = next(filter(None, earlier), None)
    frame = Frame(str(kwargs.get("compile_id")), history, segment, root, namespace, ours, Lineage(callers_of(code)))
    names = set(namespace)
    session.add(frame)
    try:
        with _settings(session), progress.compiling(f"{name} with torch.compile"):
            result = original(code, namespace, *args, **kwargs)
    except Exception as error:
        is_fullgraph = len(args) > 4 and args[4] is True
        if _record_failure(frame, error) and ours and not is_fullgraph:
            return ConvertFrameReturn()  # The frame runs eagerly, so the user still gets their result.
        raise
    finally:
        segment.seconds += frame.lap()
        frame.installed = {name: namespace[name] for name in namespace.keys() - names}
    with _writing(frame, "the guards"):
        if guarded := result.guarded_code:
            segment.rewritten, segment.guards = guarded.code, messages.read_guards(guarded.guard_manager)
            segment.strings = messages.strings_of(segment.guards)
    return result


def _record_failure(frame: Frame, error: Exception) -> bool:
    """Whether it is a failure of the compiler's, and not its decision to leave the frame to Python."""
    name, text = frame.segment.name, messages.without_boilerplate(error)
    if not isinstance(error, exc.Unsupported | exc.UserError):
        frame.history.fail(f"torch.compile failed on {name}: {type(error).__name__}: {text}")
        return True
    if not frame.segment.ends_in:
        frame.history.note(f"Dynamo ran {name} eagerly. {messages.read_message(text)[1].reason}")
    return False


def _break(session: Session, original: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
    error = kwargs.get("exc") or args[-1]
    if (frame := _frame(session)) and not getattr(error, "logged", False):
        with _writing(frame, "a graph break"):
            stop, breaks = dynamo.read_break(translator, error, frame.lineage.callers), frame.history.breaks
            known = next((known for known in breaks if dynamo.is_same_break(known, stop)), None)
            if known is None:
                breaks.append(stop)
            elif len(stop.stack) == len(frame.lineage.callers) + 1:
                # Only now is Dynamo in the frame that breaks, and not at a call of it.
                known.instruction, known.live = stop.instruction, stop.live
                known.reason = stop.reason if dynamo.skips_frame(error) else known.reason
            frame.segment.ends_in = known or stop
            frame.segment.stops_at = Span(stop.filename, stop.line)
    return original(translator, *args, **kwargs)


def _recompile(session: Session, original: Any, *args: Any, **kwargs: Any) -> Any:
    reasons = original(*args, **kwargs)
    if (frame := _frame(session)) and frame.recompile is None:
        with _writing(frame, "a recompile"):
            code, change = frame.segment.original, messages.read_change(reasons)
            where = (frame.root.co_name, code.co_filename, code.co_firstlineno)
            frame.recompile = Recompile(*where, change.reason, [change], dynamo.current_dynamic())
            frame.history.recompiles.append(frame.recompile)
    return reasons


def _back_end(session: Session, original: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    if (frame := _frame(session)) is None:
        return original(output, module, *args, **kwargs)
    segment, graph = frame.segment, StockGraph(module.forward)
    segment.compiled, segment.calls = graph, 0
    with _writing(frame, "the FX graph"):
        segment.fx = frame.lineage.snapshot(module, session.standing_for)
        graph.eager = segment.fx.forward
        graph.held = [x for x in (*module.parameters(), *module.buffers()) if not x.is_inference()]
        inlined = (code for code in output.tracing_context.traced_code if root_of(code) is not frame.root)
        segment.inlined = [code for code in dict.fromkeys(inlined) if "_dynamo" not in Path(code.co_filename).parts]
    segment.seconds += frame.lap()
    progress.reached("the back end")
    back_end = getattr(output.compiler_fn, "__name__", None) or getattr(output.compiler_fn, "compiler_name", "")
    try:
        graph.run = original(output, module, *args, **kwargs)
    except BaseException:
        _mark_the_rest(frame, session, "torch.compile failed before this stage.")
        raise
    _mark_the_rest(frame, session, "this back end has no such stage, or does not reveal it.")
    if "cudagraphs" in str(back_end) or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        _forbid_replay(frame)
    optimizers = [value for value in output.local_scope.values() if isinstance(value, torch.optim.Optimizer)]
    return _counted(weakref.ref(frame), graph.run, list(map(weakref.ref, optimizers)))


def _mark_the_rest(frame: Frame, session: Session, why: str) -> None:
    if session.missing:
        why = f"torch {torch.__version__} does not reveal it."
    for stage in ("aten", "prims", "fuse", "plan"):
        frame.mark_unavailable(stage, why)


def _forbid_replay(frame: Frame) -> None:
    """It would overwrite the results of a CUDA graph, or leave the other processes waiting in a collective."""
    assert isinstance(frame.segment.compiled, StockGraph)
    frame.segment.compiled.replays = False
    frame.history.note("Under torch.compile, a CUDA graph or a graph of a distributed job is not replayed to time it.")


def _counted(known: weakref.ref[Frame], compiled: Any, owners: list[weakref.ref[Any]]) -> Callable[..., Any]:
    """Under `watch` this stays in the user's cache, so it keeps nothing alive, and does nothing more afterwards."""

    def run(*inputs: Any) -> Any:
        if Session.current() is None or (frame := known()) is None or not frame.history.keep_inputs:
            return compiled(*inputs)
        segment, graph, started = frame.segment, frame.segment.compiled, time.perf_counter()
        assert isinstance(graph, StockGraph)
        segment.calls, segment.inputs = segment.calls + 1, None
        try:
            results = following.run_graph(segment, compiled if graph.modes else lambda *x: graph.first_call(x), inputs)
        finally:
            frame.history.in_graphs += time.perf_counter() - started
        segment.inputs = kept = Inputs(inputs)  # Only those that it can run on are worth replaying.
        kept.owners = [owner() for owner in owners]
        nodes = (result.grad_fn for result in results if isinstance(result, torch.Tensor))
        if node := next((node for node in nodes if type(node).__name__ == "CompiledFunctionBackward"), None):
            node.register_prehook(count_backward)
            watch_backward(results, segment.backward_callers)
        following.leave_graph(segment)
        return results

    def count_backward(_: Any) -> None:
        if frame := known():
            frame.segment.foreign_backwards += 1

    return run


# AOTAutograd.


class _StructuredLog(logging.Handler):
    """The log has each graph as text only. The graph itself is a variable of the function that logs it."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def emit(self, record: logging.LogRecord) -> None:
        metadata = getattr(record, "metadata", None) or {"": None}
        kind = next(iter(metadata))
        name = metadata[kind].get("name") if kind == "artifact" else kind
        frame = _frame(self._session) if Session.current() is self._session else None
        if frame is None or frame.segment.compiled is None:
            return
        if name in _GRAPHS:
            stage, heading, variable = _GRAPHS[name]
            if isinstance(module := _local(variable), torch.fx.GraphModule):
                seconds = frame.lap()
                with _writing(frame, "AOTAutograd's graph"):
                    frame.add_stage(stage, frame.lineage.listing(stage, module, heading), seconds)


# Dynamo is still watching for frames while a backward runs, and would compile the log's handler and our hooks.
for _code in (_StructuredLog.emit.__code__, *watch_backward.__code__.co_consts, *_counted.__code__.co_consts):
    if isinstance(_code, CodeType) and _code.co_name != "run":
        eval_frame.set_code_exec_strategy(_code, eval_frame._FrameExecStrategy(*[eval_frame._FrameAction.SKIP] * 2))


# Inductor.


def _lower(session: Session, original: Any, *args: Any, **kwargs: Any) -> Any:
    """A backward is lowered when it is first needed, which is long after its frame was compiled."""
    if (frame := _frame(session)) is None or not frame.segment.guards:
        return original(*args, **kwargs)
    frame.lap()
    try:
        with _settings(session), progress.compiling(f"the backward of {frame.segment.name} with torch.compile"):
            return original(*args, **kwargs)
    except Exception as error:
        frame.history.fail(f"torch.compile failed on a backward: {type(error).__name__}: {error}")
        raise


def _generate(session: Session, original: Any, lowering: Any, *args: Any, **kwargs: Any) -> Any:
    frame = _frame(session)
    if frame is None or not isinstance(graph := frame.segment.compiled, StockGraph) or frame.is_generating:
        return original(lowering, *args, **kwargs)
    backward, seconds = lowering.is_backward, frame.lap()
    with _writing(frame, "the lowered graph"):
        listing = frame.lineage.listing("backward_" * backward + "prims", lowering.module)
        frame.add_stage("prims", listing, seconds, backward)
    frame.steps, frame.refusals, frame.is_generating = [], {}, True
    progress.reached("generating and building kernels")
    try:
        module = original(lowering, *args, **kwargs)
    except Exception:
        if frame.steps:
            frame.add_stage("fuse", inductor.fusion_listing(frame.steps, frame.lineage), 0.0, backward)
        raise
    finally:
        frame.is_generating = False
    seconds = frame.lap()
    with _writing(frame, "Inductor's kernels"):
        _record_output(frame, graph, module, backward, seconds)
    if torch._inductor.config.triton.cudagraphs and "cuda" in lowering.device_types:
        _forbid_replay(frame)
    return module


def _record_output(frame: Frame, graph: StockGraph, module: Any, backward: bool, seconds: float) -> None:
    steps, text = frame.steps, Path(module.__file__).read_text(encoding="utf-8")
    output = inductor.Output(text, steps, frame.lineage)
    if steps or not output.has_kernels:
        frame.add_stage("fuse", inductor.fusion_listing(steps, frame.lineage), 0.0, backward)
    frame.add_stage("plan", output.listing(), seconds, backward)
    on_gpu = torch.cuda.is_initialized() and torch.version.cuda
    target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if on_gpu else "gpu"
    graph.kernels += output.kernels("backward" if backward else "forward", target)
    graph.decisions += inductor.decisions(steps, frame.refusals)
    graph.library_calls += (step.name for step in steps if not step.generated)
    graph.files.append(Generated(module, text, steps))
    graph.generated, graph.has_backward = True, graph.has_backward or backward


def _step(session: Session, original: Any, wrapper: Any, name: str, debug_handle: int | None = None) -> Any:
    """The number that we hand on becomes a comment above the step in the calling code."""
    from torch._inductor.virtualized import V

    if (frame := _frame(session)) and frame.is_generating:
        caller = sys._getframe(2).f_locals
        with _writing(frame, "a fusion group"):
            frame.numbered = debug_handle = frame.numbered + 1
            work = caller["node_schedule"] if "node_schedule" in caller else caller["self"]
            frame.steps.append(inductor.read_step(V.graph, debug_handle, name, work, frame.lineage))
    return original(wrapper, name, debug_handle)


def _refusal(session: Session, original: Any, why: Any, reason: str, *args: Any) -> Any:
    if frame := _frame(session):
        with _writing(frame, "a refusal to fuse"):
            frame.refusals[why.name1, why.name2] = messages.read_refusal(reason % args if args else reason)
    return original(why, reason, *args)


TAPS: dict[str, tuple[str, str, Callable[..., Any]]] = {
    "the frames that it compiles": ("torch._dynamo.convert_frame", "_compile", _compile_frame),
    "its graph breaks": ("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.log_graph_break", _break),
    "why it recompiles": ("torch._dynamo.convert_frame", "get_and_maybe_log_recompilation_reasons", _recompile),
    "its FX graphs": ("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", _back_end),
    "when a backward compiles": ("torch._inductor.compile_fx", "_compile_fx_inner", _lower),
    "its kernels": ("torch._inductor.graph", "GraphLowering.compile_to_module", _generate),
    "its fusion groups": (
        "torch._inductor.codegen.wrapper",
        "PythonWrapperCodegen.write_provenance_debug_handle",
        _step,
    ),
    "its refusals to fuse": ("torch._inductor.scheduler", "WhyNoFuse.__call__", _refusal),
}
