"""What a graph makes inside `torch.inference_mode()` must reach the program as an inference tensor."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from compiler_lab import internals
from compiler_lab.ir.boundary import same_memory
from compiler_lab.runtime.calling import Run


def with_inference_outputs(run: Run, positions: Collection[int]) -> Run:
    def marked(*inputs: Any) -> Sequence[Any]:
        outputs = list(run(*inputs))
        with internals.InferenceMode(True):
            for position in positions:
                outputs[position] = same_memory(outputs[position])
        return outputs

    return marked if positions else run
