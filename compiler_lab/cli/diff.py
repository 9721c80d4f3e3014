"""`compiler-lab diff a.json b.json`: what came and went between two saved reports."""

from __future__ import annotations

import argparse

from compiler_lab.cli import UsageError
from compiler_lab.report import diff


def diff_reports(flags: argparse.Namespace) -> int:
    try:
        changes = diff(flags.before, flags.after)
        if flags.output:
            changes.save(flags.output)
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    print(changes)
    if flags.output:
        print(f"Saved the comparison as {flags.output}")
    return 0
