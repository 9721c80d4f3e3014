"""`compiler-lab explain script.py`: run a script as `%%compile` runs a cell."""

from __future__ import annotations

import argparse
import ast
import os
import sys
import tokenize
import traceback
from pathlib import Path
from types import ModuleType

from compiler_lab.cli import UsageError
from compiler_lab.explaining.entry import watching
from compiler_lab.notebook.cell import CellRun, Memory
from compiler_lab.notebook.flags import Settings, settings_from
from compiler_lab.notebook.tracebacks import without_our_frames
from compiler_lab.report.report import check_suffix
from compiler_lab.report.sources import Program
from compiler_lab.report.verdict import plural


def explain_script(flags: argparse.Namespace, arguments: list[str]) -> int:
    """The status is the script's own. If that is 0, it is 1 where `--max-breaks` is not met."""
    script: Path = flags.script
    try:
        settings, source = _checked(flags), _read(script)
        tree = ast.parse(source, os.path.abspath(script))
    except SyntaxError as error:
        traceback.print_exception(error.with_traceback(None))
        return 1
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    output = flags.output and flags.output.resolve()  # The script may change directory.

    lines, docstring = source.rstrip("\n").split("\n"), ast.get_docstring(tree, clean=False)
    if flags.engine == "torch" and _calls_torch_compile(tree):
        if flags.mode or flags.dynamic or flags.fullgraph or flags.backend:
            raise UsageError("This script calls torch.compile itself, so its own arguments hold. Change them there.")
        with watching(Program(os.path.abspath(script), script.name, lines)) as report:
            status, failure = _execute(tree.body, script, arguments, docstring)
        report._document.show = settings.show
    else:
        run = CellRun(tree.body, lines, script.name, settings, Memory())
        run.start()
        status, failure = _execute(run.statements, script, arguments, docstring)
        report = run.finish(failure)
    if settings.timing and failure is None:
        _ = report.advice  # It replays the graphs, and tries what it can.
    print(report)
    if output:
        report.save(output)
        print(f"Saved the report as {flags.output}")

    if status == 0 and flags.max_breaks is not None:
        if len(report.breaks) > flags.max_breaks:
            problem = f"{plural(len(report.breaks), 'graph break')}, and --max-breaks is {flags.max_breaks}"
        elif report.errors or not report.graphs:
            problem = "the breaks could not be counted, as the script did not compile"
        else:
            return 0
        print(f"compiler-lab: {problem}.", file=sys.stderr)
        return 1
    return status


def _checked(flags: argparse.Namespace) -> Settings:
    if flags.output:
        check_suffix(flags.output)
        if not flags.output.parent.is_dir():
            raise ValueError(f"Cannot save the report in {flags.output.parent}: there is no such folder.")
    if flags.max_breaks is not None and flags.max_breaks < 0:
        raise ValueError("--max-breaks cannot be negative.")
    if flags.script.suffix == ".ipynb":
        raise ValueError("This is a notebook. Put %%compile on its cells, or export it as a script first.")
    return settings_from(flags)


def _calls_torch_compile(tree: ast.Module) -> bool:
    """As `torch.compile`, under an imported name, or as `model.compile()`, which unlike `re`'s takes no pattern."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("torch"), "compile") | ast.Call(ast.Attribute(_, "compile"), []):
                return True
            case ast.ImportFrom("torch", names) if any(name.name == "compile" for name in names):
                return True
    return False


def _read(script: Path) -> str:
    with tokenize.open(script) as file:  # Decodes as Python does, minding a byte-order mark or a coding line.
        return file.read()


def _execute(
    statements: list[ast.stmt], script: Path, arguments: list[str], docstring: str | None
) -> tuple[int, BaseException | None]:
    """Run it as `python script.py` would."""
    module = sys.modules["__main__"] = ModuleType("__main__", docstring)
    module.__file__ = os.path.abspath(script)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        exec(compile(ast.Module(statements, []), module.__file__, "exec", dont_inherit=True), vars(module))
    except SystemExit as leaving:
        if isinstance(leaving.code, int | None):
            return leaving.code or 0, leaving if leaving.code else None
        print(leaving.code, file=sys.stderr)
        return 1, leaving
    except BaseException as error:
        traceback.print_exception(error.with_traceback(without_our_frames(error.__traceback__)))
        return 130 if isinstance(error, KeyboardInterrupt) else 1, error
    return 0, None
