"""Writes the viewer's copy of the report format: `python extension/generate_document.py`.

    class Place: filename: str; line: int    ->    export const readPlace = object({ filename: text(), line: ... });

Each dataclass of `compiler_lab/report/document.py` becomes a reader from `src/schema.ts`, and the type of its result.
"""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from pathlib import Path
from typing import Any

from compiler_lab.report import codec, document

TARGET = Path(__file__).parent / "src" / "generated" / "document.ts"

_PRIMITIVES = {str: "text", int: "numeric", float: "numeric", bool: "flag"}
_HEAD = """// Generated from compiler_lab/report/document.py by extension/generate_document.py. Do not edit.

import { flag, list, numeric, object, optional, table, text } from "../schema";
"""


def typescript() -> str:
    constants = {"FORMAT": document.FORMAT, "VERSION": document.VERSION, "MIME_TYPE": document.MIME_TYPE}
    constants["MAX_BYTES"] = codec.MAX_BYTES
    declarations: dict[type, str] = {}
    for cls in (document.Document, document.Progress, document.Output):
        _declare(cls, declarations)
    lines = "".join(f"export const {name} = {json.dumps(value)};\n" for name, value in constants.items())
    return "\n".join([_HEAD, lines, *declarations.values()])


def _declare(cls: type, declarations: dict[type, str]) -> str:
    """The name of its reader, which is declared after those that it uses."""
    name = cls.__name__
    if cls not in declarations:
        fields = codec.schema(cls)
        # A class may hold another of its kind, as a report holds the second engine's, but that one holds none.
        nested = [key for key, (kind, _) in fields.items() if cls in typing.get_args(kind)]
        own = "".join(f"  {key}: {_reader(*fields[key], declarations)},\n" for key in fields if key not in nested)
        reader = f"export const read{name} = object({{\n{own}}});\n"
        if nested:
            others = "".join(f"  {key}: optional(object(of{name})),\n" for key in nested)
            reader = f"const of{name} = {{\n{own}}};\n"
            reader += f"export const read{name} = object({{\n  ...of{name},\n{others}}});\n"
        declarations[cls] = f"{reader}export type {name} = ReturnType<typeof read{name}>;\n"
    return f"read{name}"


def _reader(kind: Any, default: Any, declarations: dict[type, str]) -> str:
    container, arguments = typing.get_origin(kind), typing.get_args(kind)
    if container in (list, tuple, types.UnionType):
        return f"{'optional' if container is types.UnionType else 'list'}({_reader(arguments[0], None, declarations)})"
    if container is dict:
        return f"table({_reader(arguments[1], None, declarations)})"
    if dataclasses.is_dataclass(kind):
        return _declare(typing.cast(type, kind), declarations)
    return f"{_PRIMITIVES[kind]}({json.dumps(default) if default and default is not dataclasses.MISSING else ''})"


if __name__ == "__main__":
    TARGET.write_text(typescript(), encoding="utf-8")
