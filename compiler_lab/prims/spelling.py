"""How a prim is written in a target language. The printers own the parentheses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch

DTYPES = (  # Those that kernels take.
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


@dataclass(frozen=True)
class Infix:
    symbol: str


@dataclass(frozen=True)
class Call:
    function: str


@dataclass(frozen=True)
class Template:
    """Text with a `{}` for each operand, which is put in parentheses unless it is a name or a call."""

    text: str


Spelling: TypeAlias = Infix | Call | Template
# One spelling for all dtypes, or one for each of "float32", "float64", "float", "int" and "bool" that needs its own.
Spellings: TypeAlias = Spelling | Mapping[str, Spelling]


def kind_of(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


def choose(spellings: Spellings, dtype: torch.dtype) -> Spelling:
    if not isinstance(spellings, Mapping):
        return spellings
    return spellings.get(str(dtype).removeprefix("torch.")) or spellings[kind_of(dtype)]
