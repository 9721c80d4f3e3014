"""Documents to JSON and back. Fields at their default are left out, and loading trusts nothing.

The dataclasses' annotations are the schema. A key that this version does not know is ignored, so that a
later release can add one without raising the format's version.
"""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy

from compiler_lab.report.document import FORMAT, VERSION, Document

MAX_BYTES = 256 * 2**20  # A BERT-base report is a few megabytes.
MAX_DEPTH = 32  # Of lists and objects inside one another. Version 1 needs 10.
MAX_VALUES = 10_000_000

_NO_MARK = bytes(byte for byte in range(256) if byte not in b'"[]{},')

Censor = Callable[[str, str], str]  # (key, text) -> the text that may be saved.


class ReportError(ValueError):
    """The text is not a report that this version can open."""


def dumps(document: Document, censor: Censor) -> str:
    fields = {"format": FORMAT, "version": VERSION, **encode(document, censor)}
    return json.dumps(fields, separators=(",", ":"), allow_nan=False)


def censored(document: Document, censor: Censor) -> Document:
    return _decode(Document, encode(document, censor), "report")


def encode(value: Any, censor: Censor, key: str = "") -> Any:
    if isinstance(value, str):
        return censor(key, str(value))
    if isinstance(value, list | tuple):
        return [encode(item, censor, key) for item in value]
    if isinstance(value, dict):
        return {name: encode(item, censor, key) for name, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else 0.0
    if value is None or isinstance(value, int):
        return value
    fields = schema(value.__class__).items()
    return {
        name: encode(item, censor, name) for name, (_, default) in fields if (item := getattr(value, name)) != default
    }


def loads(text: str | bytes) -> Document:
    if len(text) > MAX_BYTES:
        raise ReportError(f"This is larger than a report may be, which is {MAX_BYTES >> 20} MiB.")
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "surrogatepass")
        _check_limits(text)
        fields = json.loads(text)
    except ReportError:
        raise
    except (ValueError, RecursionError) as error:
        raise ReportError(f"This is not a Compiler Lab report: it is not valid JSON ({error}).") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ReportError(f'This is not a Compiler Lab report: it lacks "format": "{FORMAT}".')
    version = _decode(int, fields.get("version"), "version")
    if version < 1:
        raise damaged(f"there is no format version {version}")
    if version > VERSION:
        raise ReportError(
            f"This report is in format version {version}, and this Compiler Lab reads up to version {VERSION}. "
            "Upgrade Compiler Lab to open it."
        )
    document: Document = _decode(Document, fields, "report")
    _check_references(document)
    if document.other:
        if document.other.other:
            raise damaged("it holds more than two engines")
        _check_references(document.other)
    return document


def _check_limits(text: str) -> None:
    """Before parsing, which would use many times the memory of the text. It looks only outside the strings."""
    plain = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = numpy.frombuffer(plain.translate(None, _NO_MARK), numpy.uint8)
    quotes = marks == ord('"')
    marks = marks[~(numpy.logical_xor.accumulate(quotes) | quotes)]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    # A byte is enough to count in, since the depth passes the limit before it wraps round.
    depths = numpy.cumsum(opens.view(numpy.int8) - closes.view(numpy.int8), dtype=numpy.int8)
    if depths.max(initial=0) > MAX_DEPTH:
        raise ReportError(f"This is nested more deeply than a report may be, which is {MAX_DEPTH} levels.")
    if len(marks) - numpy.count_nonzero(closes) > MAX_VALUES:
        raise ReportError(f"This holds more values than a report may, which is {MAX_VALUES:,}.")


@cache
def schema(cls: type) -> dict[str, tuple[Any, Any]]:
    """Each field's type and default."""
    hints = typing.get_type_hints(cls)
    return {
        field.name: (hints[field.name], field.default_factory() if callable(field.default_factory) else field.default)
        for field in dataclasses.fields(cls)
        if field.metadata.get("saved", True)
    }


def _decode(kind: Any, value: Any, where: str) -> Any:
    container, arguments = typing.get_origin(kind), typing.get_args(kind)
    if container is types.UnionType:
        return None if value is None else _decode(arguments[0], value, where)
    if container in (list, tuple) and isinstance(value, list):
        return container(_decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if container is dict and isinstance(value, dict):
        return {name: _decode(arguments[1], item, where) for name, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_object(kind, value, where)
    if kind in (int, float):
        if type(value) in (int, kind) and abs(value) < 2**63:  # NaN fails this test too.
            return kind(value)
    elif type(value) is kind:
        return value
    raise damaged(f"{where} is not a valid {(container or kind).__name__}")


def _decode_object(cls: Any, value: dict[str, Any], where: str) -> Any:
    fields = {}
    for name, (kind, default) in schema(cls).items():
        if name in value:
            fields[name] = _decode(kind, value[name], f"{where}.{name}")
        elif default is dataclasses.MISSING:
            raise damaged(f"{where} has no {name}")
    return cls(**fields)


def _check_references(document: Document) -> None:
    def check(indices: Iterable[int | None], table: str) -> None:
        size = len(getattr(document, table))
        for index in indices:
            if index is not None and not 0 <= index < size:
                raise damaged(f"it refers to {table}[{index}], which does not exist")

    for stack in (*(origin.stack for origin in document.origins), *(stop.stack for stop in document.breaks)):
        check(stack, "places")
    check((measurement.segment for measurement in document.timing.measurements), "segments")
    check((index for measurement in document.timing.measurements for index in measurement.origins), "origins")
    check(document.order, "segments")
    if profile := document.profile:
        check((interval.segment for interval in (*profile.host, *profile.device, *profile.idle)), "segments")
    for segment in document.segments:
        check((segment.resumes, segment.ends_in), "breaks")
        check((index for origins in segment.guard_origins for index in origins), "origins")
        check(segment.backward_from, "origins")
    kernels = [kernel for graph in document.graphs for kernel in (*graph.kernels, *graph.user_kernels)]
    listings = [segment.bytecode for segment in document.segments] + [kernel.text for kernel in kernels]
    listings += [stage.lines for graph in document.graphs for stage in graph.stages]
    check((index for kernel in kernels for index in kernel.origins), "origins")
    check((index for lines in listings for line in lines for index in line.origins), "origins")


def damaged(problem: str) -> ReportError:
    return ReportError(f"This report is damaged: {problem}.")
