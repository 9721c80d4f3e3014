"""The `%%compile` magic.

An ordinary cell magic would be handed the cell as a string, and would have to imitate IPython to run it.
So instead the first line is turned into a string literal, and the cell goes through IPython as any other
cell does. An AST transformer sees the literal and rewrites the rest. Tracebacks, line numbers, `await`,
`%time`, a trailing semicolon and the last value are then IPython's own.
"""

from __future__ import annotations

import argparse
import ast
import gc
import keyword
import re
import shlex
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import leading_indent
from IPython.core.magic import Magics, cell_magic, magics_class

from compiler_lab.notebook.cell import CellRun, Memory
from compiler_lab.notebook.display import Output, Outputs
from compiler_lab.notebook.flags import Settings, add_flags, settings_from
from compiler_lab.report import Report
from compiler_lab.report.document import Document, Strings
from compiler_lab.report.strings import Concealer

_FIRST_LINE = re.compile(r"%%compile(\s|$)")
_RUNS_ITS_BODY = re.compile(r"%%(time|timeit|capture|prun)\s")
_MOST_CELLS = 32  # Whose compiled code is kept for their next run.
_RUNS_PER_COLLECTION = 16


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(prog="%%compile", add_help=False, allow_abbrev=False)
        add_flags(self)
        self.add_argument("-o", metavar="NAME", dest="name", help="bind the report to this name")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage()}")


@dataclass
class _Running:
    run: CellRun
    output: Output
    name: str | None
    depth: int


@magics_class
class CompileMagic(Magics, ast.NodeTransformer):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._outputs = Outputs(shell)
        self._memories: dict[tuple[str, Settings], Memory] = {}
        self._runs = 0
        self._running: list[_Running] = []
        self._cell_ids: list[str | None] = []  # Of the cells that are executing: one may run another.
        self._lines: list[str] = []

    @classmethod
    def install(cls, shell: Any) -> None:
        if any(type(transformer).__name__ == cls.__name__ for transformer in shell.ast_transformers):
            return
        magic = cls(shell)
        shell.register_magics(magic)
        shell.input_transformers_cleanup.append(magic._quote_first_line)
        shell.ast_transformers.append(magic)
        shell.events.register("pre_run_cell", magic._before_cell)
        shell.events.register("post_run_cell", magic._after_cell)

    @cell_magic
    def compile(self, line: str, cell: str) -> Any:
        """Run the cell once with its tensor code compiled, and show every stage of the compiler.

        %%compile [--engine lab|torch|both] [--mode M] [--dynamic] [--fullgraph] [--backend B] [--target T]
                  [--off RULE] [--show PANES] [--no-timing] [-o NAME]

        Imports, definitions and the building of models and inputs run as plain Python. Everything below a
        `# compile` line is compiled. `-o NAME` binds the report to a name.
        """
        # Only `run_cell_magic` and aliases get here. A typed cell takes the way that the module describes.
        shell, source = self.shell, self.shell.transform_cell(f"%%compile {line}\n{cell}")
        filename = shell.compile.cache(source, shell.execution_count)
        tree = shell.compile.ast_parse(source, filename)
        self._cell_ids.append(None)
        failure = None
        try:
            body = shell.transform_ast(tree).body
            last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None)
            exec(shell.compile(ast.Module(body, []), filename, "exec"), shell.user_ns)
            value = eval(
                shell.compile(ast.fix_missing_locations(ast.Expression(last)), filename, "eval"), shell.user_ns
            )
            return None if cell.rstrip().endswith(";") else value
        except BaseException as error:
            failure = error
            raise
        finally:
            self._finish(failure, None if failure else value)

    def _quote_first_line(self, lines: list[str]) -> list[str]:
        """Comments may come before it. IPython has already dropped leading blank lines."""
        lines = [lines[0].removeprefix("\ufeff"), *lines[1:]] if lines else lines
        first = next((index for index, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)
        if first is None or not _FIRST_LINE.match(lines[first]):
            return lines
        head, body = lines[: first + 1], lines[first + 1 :]
        body = leading_indent(body) if body else body  # As IPython does to a cell that has no magic.
        if body and _RUNS_ITS_BODY.match(body[0]):  # That one must come first. It will bring the rest back here.
            return [body[0], head[-1], *body[1:]]
        lines = [*head, *body]
        self._lines = re.split(r"\r\n|\r|\n", "".join(lines).rstrip())
        return [*lines[:first], f"{lines[first].rstrip()!r}\n", *lines[first + 1 :]]

    def visit_Module(self, module: ast.Module) -> ast.Module:
        match module.body:
            case [ast.Expr(ast.Constant(str(line))) as first, *statements] if self._is_magic_line(line, first.lineno):
                try:
                    module.body = self._start(line, statements) or [ast.Pass()]
                except (UsageError, ValueError) as error:
                    # IPython would unregister a transformer that raised, so the cell is made to raise instead.
                    raising = f"raise __import__('IPython.core.error').core.error.UsageError({str(error)!r})"
                    module.body = ast.parse(raising).body
                except Exception as fault:
                    _warn("Compiler Lab failed on this cell, which runs as plain Python", fault)
        return module

    def _is_magic_line(self, text: str, number: int) -> bool:
        return bool(_FIRST_LINE.match(text)) and [line.rstrip() for line in self._lines[number - 1 : number]] == [text]

    def _forget_old_cells(self) -> None:
        """Dropped graphs and reports hold cycles. With models loaded, Python may leave those for hundreds of runs."""
        for key, memory in list(self._memories.items())[:-_MOST_CELLS]:
            memory.pieces.clear()
            if not memory.edits:  # Those are the user's work, and could not be made again.
                del self._memories[key]
        self._runs += 1
        if self._runs % _RUNS_PER_COLLECTION == 0 and gc.isenabled():
            gc.collect()

    def _start(self, line: str, statements: list[ast.stmt]) -> list[ast.stmt]:
        flags = _Parser().parse_args(shlex.split(self.shell.var_expand(line), comments=True)[1:])
        if flags.name is not None and (not flags.name.isidentifier() or keyword.iskeyword(flags.name)):
            raise UsageError(f"-o takes the name of a variable, and {flags.name!r} is not one.")
        settings = settings_from(flags)
        source = "\n".join(self._lines)
        memory = self._memories[source, settings] = self._memories.pop((source, settings), Memory())
        self._forget_old_cells()
        run = CellRun(statements, self._lines, "Cell", settings, memory)
        output = self._outputs.new(next(filter(None, self._cell_ids), source), settings.timing)
        run.on_iteration = lambda: output.show_progress(run.report_so_far)
        if self._outputs.has_kernel:
            run.on_compiling = output.show_stage
        run.start()
        self._running.append(_Running(run, output, flags.name, len(self._cell_ids)))
        return run.statements

    def _before_cell(self, info: Any) -> None:
        self._cell_ids.append(getattr(info, "cell_id", None))
        self._outputs.paused = True

    def _after_cell(self, result: Any) -> None:
        self._finish(result and (result.error_before_exec or result.error_in_exec), result and result.result)

    def _finish(self, error: BaseException | None, value: Any) -> None:
        try:
            while self._running and self._running[-1].depth >= len(self._cell_ids):
                self._report(self._running.pop(), error, value)
        finally:
            del self._cell_ids[-1:]
            self._outputs.paused = bool(self._cell_ids)

    def _report(self, running: _Running, error: BaseException | None, value: Any) -> None:
        try:
            report: Report = running.run.finish(error, value)
            if running.name:
                self.shell.user_ns[running.name] = report
            if report.graphs or report.breaks or report.errors or error is None:
                running.output.show(report, time_now=error is None, pieces=running.run.pieces)
        except KeyboardInterrupt:  # It stops the timing, and no more.
            running.output.stop_timing()
        except Exception as fault:
            _warn("Compiler Lab ran the cell, but could not show its report", fault)


def _warn(outcome: str, fault: Exception) -> None:
    """With no report to go by, all that the fault has in quotation marks may be the program's data."""
    cause = Concealer([Document(strings=Strings())]).message(f"{type(fault).__name__}: {fault}")
    warnings.warn(f"{outcome}: {cause}", stacklevel=3)
