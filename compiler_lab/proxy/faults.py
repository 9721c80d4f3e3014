"""Telling a bug of ours from a refusal, where code of PyTorch's that we run on proxies raises."""

from __future__ import annotations

import traceback

from compiler_lab.ir.graph import Unsupported
from compiler_lab.proxy.tensor import DataDependent, NoMetadata

_REFUSALS = (Unsupported, DataDependent, NoMetadata, RuntimeError)  # Our rules raise the last where eager would.


def is_our_bug(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("compiler_lab.") and not isinstance(error, _REFUSALS)
