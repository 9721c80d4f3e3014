"""Keeps a program's run-time strings out of what is saved or put in a notebook's output.

    key == 'sk-12345'    ->    key == <string 1>

A token, a prompt or a customer's name may reach guards, bytecode, graphs and messages. Nothing can tell a secret from
any other string, so a string is shown only if the source in the report spells it out, or if it is one of Python's or
PyTorch's own words. Equal strings get the same number, and a live explorer can ask the kernel for the list.
"""

from __future__ import annotations

import builtins
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path

import torch

from compiler_lab.capture.guarding.sources import QUOTED, spell
from compiler_lab.report import document as doc
from compiler_lab.report.colours import colour_instruction

_WORD = re.compile(r"\w+")
_PIECE = re.compile(r"[^\W_]+")
_CUT = re.compile(r"\.\.\.|…")
_NEUTRAL = re.compile(  # Counters, special methods, devices, PyTorch's classes, and the names that Dynamo makes up.
    r"\d{0,3}|__[a-z_]+__|(cpu|cuda|meta|mps|xpu)(:\d+)?|torch(\.\w+)+|cell_contents|(_dynamo|__import|__builtins)_\w+"
)
_OPTIONS = (  # What PyTorch's operators and modules take to choose among their ways.
    "none mean sum batchmean prod amax amin tanh zeros constant reflect replicate circular same valid floor trunc "
    "nearest nearest-exact linear bilinear bicubic trilinear area border reflection left right ij xy fro nuc ortho "
    "forward backward highest high medium"
)
_DYNAMOS = "l g self modules parameters buffers data"  # The pieces that it adds to the names of a graph's inputs.
_SHORTEST_BARE = 8  # A shorter string, if it is all letters and not in quotation marks, is an ordinary word.
_TELLING = 12  # Characters.


class Concealer:
    """`documents` are shown together. A comparison may quote the messages of `others`, whose source is not shown."""

    def __init__(self, documents: Sequence[doc.Document], others: Iterable[doc.Document] = ()) -> None:
        self._strings = [document.strings for document in (*documents, *others) if document.strings]
        self._source = "\n".join(line.text for each in documents for file in each.files for line in file.lines)
        self._words = {*_WORD.findall(self._source), *(name for strings in self._strings for name in strings.code)}
        self._numbers: dict[str, int] = {}
        self._is_public = cache(self._judge)
        self._names = {name for strings in self._strings for name in strings.names if not self._is_public_name(name)}
        self._values = {value for strings in self._strings for value in strings.values if not self._is_public(value)}

    @property
    def hidden(self) -> list[str]:
        """By their numbers, which count from 1."""
        return list(self._numbers)

    def document(self, document: doc.Document) -> doc.Document:
        """A copy to share. A report that was loaded has been through this already."""
        other = document.other and self.document(document.other)
        comparison = document.comparison and self.comparison(document.comparison)
        if document.strings is None:
            return replace(document, other=other, comparison=comparison)
        inputs = self._dynamos_inputs(document) if document.engine == "torch" else {}
        return replace(
            document,
            segments=[self._segment(segment, inputs) for segment in document.segments],
            origins=[self._origin(origin, inputs) for origin in document.origins],
            breaks=[self._break(stop) for stop in document.breaks],
            recompiles=[self._recompile(recompile) for recompile in document.recompiles],
            notes=[*map(self.message, document.notes)],
            errors=[*map(self.message, document.errors)],
            verdict=self.verdict(document.verdict),
            profile=document.profile and self.profile(document.profile),
            other=other,
            comparison=comparison,
        )

    def verdict(self, verdict: doc.Verdict) -> doc.Verdict:
        return replace(verdict, advice=[*map(self._advice, verdict.advice)])

    def profile(self, profile: doc.Profile) -> doc.Profile:
        return replace(
            profile,
            advice=[*map(self._advice, profile.advice)],
            modules=[replace(cost, module=self._module(cost.module)) for cost in profile.modules],
            trials=[replace(trial, problem=self.message(trial.problem)) for trial in profile.trials],
        )

    def comparison(self, comparison: doc.Comparison) -> doc.Comparison:
        def side(side: doc.Side) -> doc.Side:
            return replace(side, items=[replace(item, text=self.message(item.text)) for item in side.items])

        lines = [replace(line, sides=[*map(side, line.sides)]) for line in comparison.lines]
        return replace(comparison, lines=lines, notes=[*map(self.message, comparison.notes)])

    def message(self, text: str) -> str:
        """An exception's text may hold a string without quotation marks, so those that are known are looked for."""
        if not self._strings:
            return text
        return self._expression(self._unquoted(text), after_a_dot=True)

    # What may be shown.

    def _judge(self, text: str) -> bool:
        if text in self._words or text in _vocabulary() or _NEUTRAL.fullmatch(text):
            return True
        if any(text in strings.names for strings in self._strings) and self._is_public_name(text):
            return True
        if len(pieces := _CUT.split(text)) == 2 and all(pieces):  # A long string, of which only its ends are spelled.
            return all(piece in self._source for piece in pieces)
        spellings = {text, repr(text)[1:-1]}
        return any(f"{quote}{spelling}{quote}" in self._source for quote in "'\"" for spelling in spellings)

    def _is_public_name(self, name: str) -> bool:
        """A submodule is named where it is built, which capture does not go through, and often with a counter."""
        stem = re.sub(r"_?\d{1,3}$", "", name)
        if name in self._words or name in _vocabulary() or _NEUTRAL.fullmatch(name):
            return True
        return not self._words_of_files.isdisjoint((name, stem, f"{stem}_"))

    @cached_property
    def _words_of_files(self) -> set[str]:
        return {word for strings in self._strings for text in strings.files for word in _WORD.findall(text)}

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {spelled(value): value for value in self._values for spelled in (repr, json.dumps, spell)}

    @cached_property
    def _bare(self) -> list[tuple[str, str]]:
        """The strings to look for where nothing marks them, each with as much of it as tells it."""
        given = {value for value in os.environ.values() if len(value) >= _SHORTEST_BARE and not self._is_public(value)}
        seen = {value for value in self._values if len(value) >= (_SHORTEST_BARE if value.isalpha() else 4)}
        found = [*((value, value) for value in given), *((value, value[:_TELLING]) for value in seen)]
        return sorted(found, key=lambda pair: -len(pair[0]))

    # Hiding.

    def _stand_in(self, text: str) -> str:
        return f"<string {self._numbers.setdefault(text, len(self._numbers) + 1)}>"

    def _expression(self, text: str, after_a_dot: bool = False) -> str:
        """Where everything in quotation marks is the program's, as in a guard."""
        if "'" in text or '"' in text:
            text = QUOTED.sub(lambda found: found[0] if self._is_public(found[2]) else self._stand_in(found[2]), text)
        if self._names:
            names = r"(?<=\w\.)\w+" if after_a_dot else r"(?<!<)(?<!<string )\b\w+"
            text = re.sub(names, lambda found: self._stand_in(found[0]) if found[0] in self._names else found[0], text)
        return text

    def _known(self, text: str) -> str:
        """Generated code has strings of its own, so there only those that came from the program are hidden."""

        def hidden(found: re.Match[str]) -> str:
            if found[0] in self._spellings:
                return self._stand_in(self._spellings[found[0]])
            return found[0].replace(found[2], self._known(found[2]), 1)  # It may be quoted inside one of ours.

        return QUOTED.sub(hidden, text) if self._spellings and ("'" in text or '"' in text) else text

    def _unquoted(self, text: str) -> str:
        """Whoever wrote it may have kept only a long string's beginning. A short one counts only as a whole word."""
        text = self._known(text)
        for value, beginning in self._bare:
            if beginning not in text or (value.isalpha() and value in _our_words()):
                continue
            if len(value) < _TELLING:
                text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", lambda found: self._stand_in(found[0]), text)
                continue
            before, *after = text.split(beginning)
            rest = value[len(beginning) :]
            tails = (part[sum(takewhile(bool, map(str.__eq__, part, rest))) :] for part in after)
            text = self._stand_in(value).join([before, *tails])
        return text

    def _dynamos_inputs(self, document: doc.Document) -> dict[str, str]:
        """It makes their names from the keys that lead to them. These are other names for those that need one."""
        public = {piece.lower() for word in (*self._words, *_vocabulary()) for piece in _PIECE.findall(word)}
        public |= {*_DYNAMOS.split()}
        inputs = sorted(document.strings.inputs) if document.strings else []
        private = (name for name in inputs if not all(p in public or _NEUTRAL.fullmatch(p) for p in name.split("_")))
        return {name: f"input_{number}_" for number, name in enumerate(private, start=1)}

    def _origin(self, origin: doc.Origin, inputs: dict[str, str]) -> doc.Origin:
        module = self._module(origin.module)
        return replace(origin, module=module, variable=inputs.get(origin.variable) or self._expression(origin.variable))

    def _module(self, path: str) -> str:
        return re.sub(r"<string \d+>|\w+", self._name, self._expression(path)) if self._strings else path

    def _advice(self, advice: doc.Advice) -> doc.Advice:
        return replace(advice, text=self.message(advice.text), module=self._module(advice.module))

    def _name(self, found: re.Match[str]) -> str:
        is_public = found[0].startswith(("<", "stack")) or self._is_public_name(found[0])
        return found[0] if is_public else self._stand_in(found[0])

    def _break(self, stop: doc.Break) -> doc.Break:
        live = {name: self._expression(value) for name, value in stop.live.items()}
        return replace(stop, reason=self.message(stop.reason), hint=self.message(stop.hint), live=live)

    def _recompile(self, recompile: doc.Recompile) -> doc.Recompile:
        def guard(text: str) -> str:
            return self._expression(self.message(text))

        changes = [replace(change, reason=guard(change.reason)) for change in recompile.changes]
        return replace(recompile, reason=guard(recompile.reason), changes=changes)

    def _segment(self, segment: doc.Segment, inputs: dict[str, str]) -> doc.Segment:
        def instruction(line: doc.Line) -> doc.Line:
            text = self._unquoted(line.text) if line.mark == "added" else line.text
            text = text if line.mark == "heading" else self._expression(text)
            return line if text == line.text else replace(line, text=text, colours=colour_instruction(text))

        guards, bytecode = [*map(self._expression, segment.guards)], [*map(instruction, segment.bytecode)]
        graph = segment.graph
        if graph and (self._values or self._names or inputs):
            graph = self._graph(graph, inputs)
        return replace(segment, guards=guards, bytecode=bytecode, graph=graph)

    def _graph(self, graph: doc.Graph, inputs: dict[str, str]) -> doc.Graph:
        def renamed(text: str) -> str:
            return _WORD.sub(lambda found: inputs.get(found[0], found[0]), text) if inputs else text

        def of_stage(text: str) -> str:  # A comment says where a size comes from, as a guard would.
            return self._expression(text) if text.startswith("# ") else renamed(self._known(text))

        def of_kernel(kernel: doc.Kernel) -> doc.Kernel:
            text = _rewritten(kernel.text, self._known, str)
            return kernel if text == kernel.text else replace(kernel, text=text, assembly={})

        return replace(
            graph,
            stages=[replace(stage, lines=_rewritten(stage.lines, of_stage, renamed)) for stage in graph.stages],
            kernels=[*map(of_kernel, graph.kernels)],
            decisions=[replace(decision, reason=self._known(decision.reason)) for decision in graph.decisions],
        )


def _rewritten(lines: list[doc.Line], text: Callable[[str], str], id_: Callable[[str], str]) -> list[doc.Line]:
    result = []
    for line in lines:
        new = (text(line.text), id_(line.id), tuple(map(id_, line.inputs)), tuple(map(id_, line.parents)))
        is_same = new == (line.text, line.id, line.inputs, line.parents)
        result.append(line if is_same else doc.Line(*new, line.origins, line.mark, "", line.operator, line.elements))
    return result


@cache
def _our_words() -> frozenset[str]:
    """Those that our own sentences are made of. One that a program also holds is no less ours where we wrote it."""
    files = Path(__file__).parents[1].rglob("*.py")
    return frozenset(word for path in files for word in _WORD.findall(path.read_text(encoding="utf-8")))


@cache
def _vocabulary() -> frozenset[str]:
    own = (*dir(builtins), *dir(torch.nn.Module()), *dir(torch.Tensor), *vars(torch.nn), *vars(torch.nn.functional))
    return frozenset((*own, *_OPTIONS.split()))
