"""The controls of `torch.compile` that steer us too: its stance, and its settings about recompiles.

They live in Dynamo's modules. A program that has not imported those has set none, so we never import them.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from compiler_lab import internals
from compiler_lab.capture.limits import RECOMPILE_LIMIT, RESUMES_FOR_A_START
from compiler_lab.options import Options

WAITING = ("eager_then_compile", "aot_eager_then_compile")


class Controls(NamedTuple):
    stance: str = "default"
    recompile_limit: int = RECOMPILE_LIMIT
    error_on_recompile: bool = False
    fail_on_recompile_limit_hit: bool = False

    @classmethod
    def of(cls, options: Options) -> Controls:
        found = cls()
        if options.steered and (stance := getattr(sys.modules.get(internals.DYNAMO_FRAMES), internals.STANCE, None)):
            config = sys.modules[internals.DYNAMO_CONFIG]
            found = cls(stance.stance, *(getattr(config, name) for name in cls._fields[1:]))
        return found if options.recompile_limit is None else found._replace(recompile_limit=options.recompile_limit)

    def limit(self, is_start: bool) -> int:
        return self.recompile_limit if is_start else max(self.recompile_limit, RECOMPILE_LIMIT) * RESUMES_FOR_A_START


def their_error(name: str, message: str) -> Any:
    """Programs catch PyTorch's own classes."""
    return getattr(sys.modules[internals.DYNAMO_ERRORS], name)(message)
