"""The numbers of an optimizer's step, which stay on the host.

PyTorch counts each parameter's steps in a tensor on the CPU, and works out the step's size from that in Python:

    step += 1; size = lr / (1 - beta ** step.item())

Here the guards read the count, and it is a `Varying` like the learning rate. So they also do that arithmetic, once for
all the parameters whose counts are equal. The results go to the device together, and an effect stores the new counts.
"""

from __future__ import annotations

import operator
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import internals
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.guarding.guards import MATCHES
from compiler_lab.capture.guarding.sources import Source, beneath
from compiler_lab.capture.interpreting.outside import VARIES, Effect
from compiler_lab.capture.interpreting.values import UNHANDLED, Varying
from compiler_lab.proxy import Proxy
from compiler_lab.proxy.tensor import tensors_in

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_PACKED = 8  # Numbers in one input. Adam has seven for each group.
_FLOAT32 = struct.Struct("f")


class Counters:
    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.in_a_step = self._on_the_host = False
        self.written: dict[int, tuple[Proxy, Varying]] = {}  # By the proxy's id.
        self._stored: list[list[Proxy]] = []  # Those, as the effects have them.
        self._firsts: dict[Any, Varying] = {}  # By a key of the optimizer's state, and a value.
        self._packs: dict[Any, tuple[Proxy, dict[Source, Proxy]]] = {}  # By dtype and device, with their items.

    @contextmanager
    def step(self) -> Iterator[None]:
        self.in_a_step = True
        yield
        self.in_a_step = self._on_the_host = False
        alike: dict[Any, list[Proxy]] = defaultdict(list)
        for tensor, value in self.written.values():
            alike[value.source].append(tensor)
        for tensors in alike.values():
            self.vm.outside.effects.append(Effect(_store, (tensors, self.written[id(tensors[0])][1])))
            self._stored.append(tensors)

    def begin_group(self, on_the_host: bool) -> None:
        """Each group has its numbers at the same places of its own input, so all can share their kernels."""
        self._on_the_host, self._packs = on_the_host, {}

    def read(self, x: Any, anywhere: bool = False) -> Any:
        """The float in an input that the graph has left alone, or UNHANDLED."""
        vm = self.vm
        if not self._on_the_host or (given := vm.graph.tensors.get(id(x))) is None:
            return UNHANDLED
        if id(x) in self.written:
            return self.written[id(x)][1]
        is_number = (
            x.dtype in (torch.float32, torch.float64) and not x.requires_grad and x.memory not in vm.graph.mode.writes
        )
        if not is_number or not (x.numel() == 1 and not x.is_meta if anywhere else x.is_cpu and not x.ndim):
            return UNHANDLED
        number = Varying(given.value.item(), given.source.method("item"))
        vm.point.seen[number.source.label] = VARIES
        key = given.source.operands[1] if given.source.is_item else given.source
        if (first := self._firsts.setdefault((key, number.value), number)).source is not number.source:
            vm.guards.add(MATCHES, number.source, first.source)
        return first

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A tensor operation, if it only updates a count."""
        vm = self.vm
        is_update = target in (operator.iadd, operator.imul) and type(args[1]) in (int, float, Varying)
        if is_update and (old := self.read(args[0])) is not UNHANDLED:
            new = vm.call(target, old, args[1])
            if args[0].dtype is torch.float32:
                new = vm.sizes.compute(_as_float32, (new,))
            if type(new) is not Varying:
                raise Unsupported("A count has left the range of its dtype.")
            self.written[id(args[0])] = args[0], new
            return args[0]
        for x in tensors_in((args, kwargs)):
            if id(x) in self.written:  # The graph computes on it, as a hook may, and so must store it too.
                value = self.written.pop(id(x))[1]
                for tensors in self._stored:
                    tensors[:] = [each for each in tensors if each is not x]
                vm.call(torch.Tensor.fill_, x, self.as_tensor(value, x.device, x.dtype))
        return UNHANDLED

    def as_tensor(self, number: Varying, device: torch.device, dtype: torch.dtype) -> Proxy:
        """An element of an input that holds several."""
        vm, key = self.vm, (dtype, device)
        if key in self._packs and number.source in self._packs[key][1]:
            return self._packs[key][1][number.source]
        if key not in self._packs or len(self._packs[key][1]) == _PACKED:
            source, real = Source.call(_pack, dtype, device, label="numbers"), _pack(dtype, device)
            self._packs[key] = vm.graph.mode.from_real(real, "numbers"), {}
            vm.graph.declare_tensor(self._packs[key][0], real, source)
        pack, items = self._packs[key]
        given = vm.graph.tensors[id(pack)]
        given.source.operands += (number.source,)
        given.value[len(items)] = torch.scalar_tensor(number.value, dtype=torch.float64, device="cpu")
        items[number.source] = vm.call(torch.select, pack, 0, len(items))
        return items[number.source]


def is_of_a_count(number: Varying) -> bool:
    """If so, it moves with each step, and a guard on its range would soon fail."""
    return any(part.kind == "method" for part in beneath([number.source]))


def _as_float32(number: float) -> float:
    return _FLOAT32.unpack(_FLOAT32.pack(number))[0]  # type: ignore[no-any-return]


def _pack(dtype: torch.dtype, device: torch.device, *numbers: float) -> torch.Tensor:
    packed = torch.tensor(numbers + (0.0,) * (_PACKED - len(numbers)), dtype=dtype, device="cpu")
    return packed if device.type == "cpu" else packed.to(device, non_blocking=True)


def _store(counts: list[torch.Tensor], value: float) -> None:
    if counts:
        internals.foreach_copy_(counts, [torch.scalar_tensor(value, dtype=counts[0].dtype, device="cpu")] * len(counts))
