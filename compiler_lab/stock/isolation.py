"""Keeps an exploration out of the caches that the user's own compiled functions rely on, and the other way round.

Dynamo keeps its cache, and its decision to skip a frame, on the code object. It also puts globals in the frame's
namespace. `torch._dynamo.reset()` would clear the user's along with ours, so instead:

- A function that Dynamo has seen before runs on a copy of its code for the length of the session.
- Afterwards, each code object that only we compiled is wiped, and the globals made for it are taken out.
- What Dynamo has learnt about changing sizes is set aside, and put back.
"""

from __future__ import annotations

import gc
import os
from collections import defaultdict
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, pgo
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.utils import CleanupManager, ExactWeakKeyDictionary

from compiler_lab.stock.frames import Frame, Recording

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_copies = ExactWeakKeyDictionary()  # By the original. A cell's kept guards expect the same copy in its next run.
_cells = ExactWeakKeyDictionary()  # The code of cells, which nobody else compiles.


def root_of(code: CodeType) -> CodeType:
    """The code of the function that `code` resumes, or else `code`."""
    while code in ContinueExecutionCache.generated_code_metadata:
        code = ContinueExecutionCache.generated_code_metadata[code].code
    return code


class Isolation:
    def __init__(self) -> None:
        self._known = {id(code): code for reference in convert_frame.input_codes.seen if (code := reference())}
        self._sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
        self._restored: list[tuple[dict[str, Any], str]] = []
        self._swapped: list[tuple[FunctionType, CodeType]] = []
        if theirs := {key for key, code in self._known.items() if _has_their_state(code)}:
            for function in gc.get_objects():
                if type(function) is FunctionType and id(function.__code__) in theirs:
                    self._swap(function)

    def _swap(self, function: FunctionType) -> None:
        code = function.__code__
        if code not in _copies:
            _copies[code] = code.replace()
        self._swapped.append((function, code))
        function.__code__ = _copies[code]

    def resume(self, history: Recording) -> None:
        """Put back what the frames that outlived an earlier session need."""
        if history.own_code:
            _cells[history.own_code] = True
        pgo.get_code_state().update(history.sizes_seen)
        for frame in history.frames:
            for name in frame.installed.keys() - frame.namespace.keys():
                frame.namespace[name] = frame.installed[name]
                self._restored.append((frame.namespace, name))

    def end(self, frames: list[Frame], histories: Iterable[Recording]) -> None:
        copies = {id(_copies[code]) for _, code in self._swapped}
        # What the user's own wrappers compiled for the first time is theirs to keep.
        theirs = [frame for frame in frames if not frame.ours and id(frame.root) not in copies]
        try:
            self._remove_globals(frames, {id(frame.namespace) for frame in theirs})
            self._wipe(frames, {id(frame.root) for frame in theirs})
            for history in histories:
                lines = {f.segment.original.co_firstlineno for f in history.frames if history.keeps(f)}
                seen = pgo.get_code_state().items()
                history.sizes_seen = {at: s for at, s in seen if "<module>" in at.name and at.firstlineno in lines}
        finally:
            pgo._CODE_STATE = self._sizes_seen
            for function, code in self._swapped:
                if function.__code__ is _copies[code]:  # Or else the cell has given it new code, as a reload does.
                    function.__code__ = code

    def _remove_globals(self, frames: list[Frame], still_needed: set[int]) -> None:
        for frame in frames:
            if id(frame.namespace) not in still_needed:
                self._restored += ((frame.namespace, name) for name in frame.installed)
                # Dynamo would remove them itself once the code is freed, and some versions raise if they are gone.
                (CleanupManager.instance.get(frame.segment.rewritten) or []).clear()
            # It installs a module's alias only for the first frame to need it.
            frame.installed |= {name: value for name, value in frame.namespace.items() if name.startswith("__import_")}
        for namespace, name in self._restored:
            if id(namespace) not in still_needed:
                namespace.pop(name, None)

    def _wipe(self, frames: list[Frame], their_roots: set[int]) -> None:
        tracker = convert_frame.input_codes
        seen = [code for reference in tracker.seen if (code := reference()) and id(code) not in self._known]
        roots = ((code, root_of(code)) for code in seen)
        wiped = {id(code): code for code, root in roots if root not in _cells and id(root) not in their_roots}
        for code in wiped.values():
            if not code.co_filename.startswith(_TORCH) or any(code is frame.segment.original for frame in frames):
                eval_frame.reset_code(code)
        tracker.seen[:] = [reference for reference in tracker.seen if reference() and id(reference()) not in wiped]
        tracker.seen_ids -= wiped.keys()


def _has_their_state(code: CodeType) -> bool:
    """Most of PyTorch's own functions were only seen in order to be skipped, as they will be again."""
    if root_of(code) is not code or code in _cells:
        return False
    return not code.co_filename.startswith(_TORCH) or bool(eval_frame._debug_get_cache_entry_list(code))
