"""Branches on tensor values that only decide whether to raise, such as `assert (p >= 0).all()`.

These need no break. Capture follows the path that does not raise, and the graph checks the condition. If the
check fails, the graph is rolled back and the program runs eagerly, and so raises its own exception.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from compiler_lab import internals
from compiler_lab.capture.bytecode.decode import Decoded

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter
    from compiler_lab.proxy import Proxy

_LEAVES_THE_PATH = ("return", "yield", "jump", "branch", "branch_on_none", "next", "send", "reraise", "unknown")


def assume(vm: Interpreter, tensor: Proxy) -> bool | None:
    """The truth to assume for `tensor`, or None if the running instruction is not such a branch."""
    frame = vm.frames[-1]
    decoded, index = frame.decoded, frame.index - 1
    branch = decoded.instructions[index]
    if branch.op != "branch" or branch.target is None or tensor.numel() != 1:
        return None
    jumps_when = branch.arg[0]
    for raising_path, safe in ((index + 1, jumps_when), (branch.target, not jumps_when)):
        if _only_raises(decoded, raising_path):
            check(vm, tensor, safe)
            return bool(safe)
    return None


def _only_raises(decoded: Decoded, start: int) -> bool:
    for instruction in decoded.instructions[start:]:
        if instruction.op == "raise" or instruction.op in _LEAVES_THE_PATH:
            return instruction.op == "raise" and not _may_be_caught(decoded, instruction.handler)
    return False


def _may_be_caught(decoded: Decoded, handler: object) -> bool:
    """Whether the function itself has an `except` for it, which would make raising an ordinary path."""
    return handler is not None and any(instruction.op == "exception_matches" for instruction in decoded.instructions)


def check(vm: Interpreter, tensor: Proxy, expected: bool) -> None:
    """On the CPU, so that a failure is an exception that can be recovered from and not a device assert."""
    condition = vm.call(torch.Tensor.cpu, tensor if expected else vm.call(torch.logical_not, tensor))
    vm.call(internals.assert_async, condition, "A check that the program makes has failed.")
