"""The `compiler-lab` command."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from compiler_lab import __version__
from compiler_lab.notebook.flags import add_flags


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="compiler-lab", description="A PyTorch 2 style compiler that you can watch.")
    parser.add_argument("--version", action="version", version=f"compiler-lab {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    explain = commands.add_parser(
        "explain",
        help="run a script once with its computation compiled, and report on it",
        description="Run a script as the compile magic runs a cell. Put the script's own arguments after --.",
        allow_abbrev=False,
    )
    explain.add_argument("script", type=Path)
    explain.add_argument("arguments", nargs="*", help="passed to the script")
    explain.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the report as .html or .json")
    explain.add_argument("--max-breaks", type=int, metavar="N", help="fail if there are more graph breaks than this")
    add_flags(explain)
    diff = commands.add_parser("diff", help="show what came and went between two saved reports", allow_abbrev=False)
    diff.add_argument("before", type=Path)
    diff.add_argument("after", type=Path)
    diff.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the comparison as .html or .json")
    cache = commands.add_parser("cache", help="show what the disk cache holds, or empty it")
    cache.add_argument("action", choices=["info", "clear"])
    commands.add_parser("doctor", help="check that each back end and the JupyterLab extension work")

    words = list(sys.argv[1:] if arguments is None else arguments)
    ours = words.index("--") if "--" in words else len(words)
    flags = parser.parse_args(words[:ours])
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A report has "µs", which an ASCII locale lacks.
    # The commands import PyTorch, which takes seconds that --help should not.
    if flags.command == "cache":
        from compiler_lab.cli import cache as cache_command

        return cache_command.run(flags.action)
    if flags.command == "doctor":
        from compiler_lab.cli.doctor import doctor

        return doctor()
    from compiler_lab.cli.diff import diff_reports
    from compiler_lab.cli.explain import explain_script

    try:
        if flags.command == "diff":
            return diff_reports(flags)
        return explain_script(flags, [*flags.arguments, *words[ours + 1 :]])
    except UsageError as error:
        commands.choices[flags.command].error(str(error))


class UsageError(Exception):
    """The command line asks for something that cannot be done. It is raised before the script runs."""
