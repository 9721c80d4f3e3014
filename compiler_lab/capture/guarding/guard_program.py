"""The guard machine's instructions as numbers, arranged so that it can skip what it has seen before.

    RECALL(v1); ITEM(v1, "training"); IS(v2, False); LACKS(v1, "forward"); ITEM(v1, "_modules"); REMEMBER

All that depends on one dictionary alone is gathered between those two. While the dictionary is unchanged, the machine
skips it and takes the values that it remembered. Most of a model's guards are of that kind.
"""

from __future__ import annotations

import sys
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from types import ModuleType, NoneType
from typing import Any, NamedTuple

from compiler_lab.capture.interpreting.values import is_immutable_type

_FEWEST_TO_REMEMBER = 2  # Instructions.
_SEES_FILLING = sys.version_info >= (3, 12)  # The machine is then told when an empty dictionary gets its first item.


class Op(IntEnum):
    """In the order of the machine's own list."""

    ITEM, ATTRIBUTE, METHOD, CALL = range(4)
    HOLDS, IS, TYPE, LACKS, LENGTH, EMPTY, EQUALS, DISTINCT = range(4, 12)
    SIZES, STRIDES, DTYPE, DEVICE, REQUIRES_GRAD, IS_LAZY = range(12, 18)
    SAME_SIZES, SAME_STRIDES = range(18, 20)
    RECALL, REMEMBER, RETURN = range(20, 23)


class Instruction(NamedTuple):
    op: Op
    operands: tuple[int, ...]  # Values count from zero upwards, and constants from -1 downwards.
    numbers: tuple[int, ...] = ()
    makes: int | None = None


def assemble(program: list[Instruction], inputs: int, constants: Sequence[Any]) -> bytearray:
    """Each instruction is its operation, the count of its operands and numbers, and those. The machine writes to it."""
    blocks = _blocks(program, constants)
    read_later = {x for block in blocks for x in _operands(block) - {each.makes for each in block}}
    places, words = {n: n for n in range(inputs)}, array("q")

    def encoded(instruction: Instruction) -> list[int]:
        operands = [places[x] if x >= 0 else x for x in instruction.operands]
        if instruction.makes is not None:
            places[instruction.makes] = len(places)
        return [instruction.op, len(operands) + len(instruction.numbers), *operands, *instruction.numbers]

    for block in blocks:
        body = [word for instruction in block for word in encoded(instruction)]
        if len(block) >= _FEWEST_TO_REMEMBER:
            wanted = tuple(each.makes in read_later for each in block if each.makes is not None)
            memory = (len(body), len(wanted), 0, 0, *[0] * len(wanted))
            recall = encoded(Instruction(Op.RECALL, block[0].operands[:1], memory))
            body = [*recall, *body, *encoded(Instruction(Op.REMEMBER, (), wanted))]
        words.extend(body)
    return bytearray(words)


def _operands(block: list[Instruction]) -> set[int]:
    return {x for instruction in block for x in instruction.operands}


def _blocks(program: list[Instruction], constants: Sequence[Any]) -> list[list[Instruction]]:
    """A dictionary's block stands where it is first looked into, and every other instruction is a block by itself."""
    blocks: list[list[Instruction]] = []
    by_dictionary: dict[int, list[Instruction]] = {}
    by_item: dict[int | None, list[Instruction]] = {}
    known_to_be_plain = {~n for n, constant in enumerate(constants) if type(constant) is dict}
    tables: set[int] = set()
    for instruction in program:
        op, (subject, *others) = instruction.op, instruction.operands or (0,)
        other = constants[~others[0]] if others and others[0] < 0 else instruction
        if op in (Op.ITEM, Op.LACKS) and type(other) is str and subject in known_to_be_plain:
            if subject not in by_dictionary:
                blocks.append(by_dictionary.setdefault(subject, []))
            by_item[instruction.makes] = by_dictionary[subject]
            by_dictionary[subject].append(instruction)
        elif subject in by_item and (
            (
                _SEES_FILLING
                and (op is Op.EMPTY or (op is Op.LENGTH and subject in tables and instruction.numbers == (0,)))
            )
            or (other is not instruction and _holds_for_good(op, other))
        ):
            by_item[subject].append(instruction)
            tables.update([subject] * (op is Op.TYPE and other in (dict, OrderedDict)))
        else:
            blocks.append([instruction])
        known_to_be_plain.update(_plain_dictionaries(instruction, other))
    return blocks


def _plain_dictionaries(instruction: Instruction, other: Any) -> Iterator[int]:
    """Looking into these runs none of the user's code, so it may be done out of turn."""
    if instruction.op is Op.TYPE and other is dict:
        yield instruction.operands[0]
    elif instruction.op is Op.ATTRIBUTE and other == "__dict__" and instruction.makes is not None:
        yield instruction.makes


def _holds_for_good(op: Op, expected: Any) -> bool:
    """Whether a test that an object has passed once is one that it always passes."""
    if op is Op.TYPE:  # A module's class can be replaced, although it is built in.
        return is_immutable_type(expected) and not issubclass(expected, ModuleType)
    return op is Op.IS or (op is Op.EQUALS and _is_frozen(expected))


def _is_frozen(value: Any) -> bool:
    return all(map(_is_frozen, value)) if type(value) is tuple else type(value) in (bool, int, float, str, NoneType)
