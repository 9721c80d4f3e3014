"""Syntax colouring as data: Pygments' tokens, written as runs of a class letter and a length.

    colour_line("y = 2", "python") == "x2o1x1m1"

The viewer wraps stretches of the text itself in spans, so a report never holds HTML.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from compiler_lab.report.document import Document

_LEXERS = {"python": "python", "triton": "python", "text": "python", "cpp": "cpp"}
_CLASSES = (  # The first match wins. Anything else is "x".
    (Token.Comment.Preproc, "p"),
    (Token.Comment, "c"),
    (Token.Keyword, "k"),
    (Token.Operator.Word, "k"),
    (Token.Operator, "o"),
    (Token.Literal.String, "s"),
    (Token.Literal.Number, "m"),
    (Token.Name.Builtin, "b"),
    (Token.Name.Decorator, "p"),
    (Token.Name.Function, "f"),
    (Token.Name.Class, "f"),
)


def paint(document: Document) -> None:
    """Colour the stages and kernels. That is slow, so it waits until a report is shown or saved."""
    for graph in (graph for each in (document, document.other) if each for graph in each.graphs):
        listings = [(stage.lines, stage.language) for stage in graph.stages]
        listings += [(kernel.text, kernel.language) for kernel in (*graph.kernels, *graph.user_kernels)]
        for lines, language in listings:
            for line in lines:
                line.colours = line.colours or colour_line(line.text, language)


def colour_line(text: str, language: str) -> str:
    # Repeated layers differ in their digits alone, and lexing is slow.
    return _colour_shape(re.sub("[0-9]", "1", text), language) if language in _LEXERS else ""


def colour_python(lines: list[str]) -> list[str]:
    """Colour consecutive lines together, since a string may span several."""
    text = "\n".join(lines)
    letters = _letters(text, "python")
    colours, start = [], 0
    for line in lines:
        colours.append(runs(letters[start : start + len(line)]))
        start += len(line) + 1
    return colours


def colour_instruction(text: str) -> str:
    """Its name, and the offset that follows it if it is the target of a jump."""
    name, offset = len(text.partition(" ")[0]), re.search(r"(  \(at \d+\))?$", text)
    rest = len(offset[0]) if offset else 0
    return runs("f" * name + "x" * (len(text) - name - rest) + "c" * rest)


def runs(letters: Iterable[str]) -> str:
    return re.sub(r"x\d+$", "", "".join(f"{letter}{len(list(run))}" for letter, run in groupby(letters)))


@lru_cache(maxsize=20_000)
def _colour_shape(text: str, language: str) -> str:
    return runs(_letters(text, language))


def _letters(text: str, language: str) -> str:
    tokens = _lexer(_LEXERS[language]).get_tokens_unprocessed(text + "\n")
    return "".join(_letter(kind) * len(value) for _, kind, value in tokens)[: len(text)]


@cache
def _lexer(name: str) -> Lexer:
    return get_lexer_by_name(name)


@cache
def _letter(kind: Any) -> str:
    return next((letter for family, letter in _CLASSES if kind in family), "x")
