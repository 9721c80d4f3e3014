"""A `Schedule` as a form to fill in. Each field is a knob, and its type says what the knob takes.

Schedule((32, 256), loads="transposed")      <->      {"blocks": "32, 256", "loads": "transposed", ...}
"""

from __future__ import annotations

import math
import typing
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, replace
from typing import Any

from compiler_lab.tile.schedule import Schedule

TYPES: dict[str, Any] = typing.get_type_hints(Schedule)
ABOUT = {
    "blocks": "The length of each side of a tile. On a CPU, 0 leaves a side whole.",
    "cut": "Splits the outer axes into two sides, of which the second starts at this axis. 0 keeps them as one.",
    "loads": "How a tile is fetched: as it lies, from an aligned address, through a transposed copy, or by TMA.",
    "warps": "The groups of 32 threads that share a tile.",
    "depth": "How far a matrix product goes along its contracted axis in one step.",
    "band": "How many rows of a product's tiles are taken together, a column at a time, to share what they read.",
    "programs": "If not 0, only so many programs run, and each takes a product's tiles in turn.",
    "skips": "Whether a product's loop leaves out the steps that a mask makes pointless.",
    "stages": "With more than one, a loop fetches its next tiles while it works on this one.",
    "unrolled": "How many turns of a loop are written out together.",
    "wide_indices": "Works out addresses in 64 bits rather than 32.",
    "threads_from": "The number of points from which threads share the work.",
    "flipped": "Makes vector lanes share the first side of a tile rather than the second.",
    "lanes": "How many elements the innermost loop takes at a time. With 0 the C++ compiler decides.",
    "peels": "Gives the ends of the innermost loop their own code, so that its middle needs no mask and no clamp.",
    "staged": "Gives each function in a chain of costly ones its own loop, whose turns the processor can overlap.",
    "remembered": "How many costly values of a row are kept from one sweep to the next.",
    "sums": "Whether sums add up in float, in double, or in float only within the innermost loop.",
}
_LARGEST = 10**9
_USUAL_BLOCK = 64


def choices(name: str) -> tuple[Any, ...]:
    """Empty for a knob that takes numbers."""
    kind = TYPES[name]
    return (False, True) if kind is bool else typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()


def spelled(schedule: Schedule) -> dict[str, str]:
    values = {name: getattr(schedule, name) for name in TYPES}
    return {name: ", ".join(map(str, x)) if isinstance(x, tuple) else str(x) for name, x in values.items()}


def read(form: Mapping[str, str], base: Schedule) -> Schedule:
    """What the form leaves out or leaves alone is as in `base`."""
    before = spelled(base)
    return replace(base, **{name: _read(name, text) for name, text in form.items() if text != before[name]})


def _read(name: str, text: str) -> Any:
    if listed := {str(choice): choice for choice in choices(name)}:
        if text not in listed:
            raise ValueError(f"`{name}` takes one of {', '.join(listed)}.")
        return listed[text]
    words, takes_several = text.replace(",", " ").split(), typing.get_origin(TYPES[name]) is tuple
    are_numbers = all(word.isdecimal() and len(word) < 12 and int(word) <= _LARGEST for word in words)
    if not (words and are_numbers and (takes_several or len(words) == 1)):
        wanted = "a whole number for each side" if takes_several else "a whole number"
        raise ValueError(f"`{name}` takes {wanted}, from 0 to {_LARGEST:,}.")
    return tuple(map(int, words)) if takes_several else int(words[0])


def turns_of(name: str, schedule: Schedule) -> Iterator[Schedule]:
    """The schedule with this knob in some other positions."""
    value = getattr(schedule, name)
    others: list[Any] = list(choices(name))
    if isinstance(value, tuple):
        for side, length in enumerate(value):
            lengths = (length // 2, length * 2, length * 4, 0) if length else (_USUAL_BLOCK, 16 * _USUAL_BLOCK)
            others += [(*value[:side], other, *value[side + 1 :]) for other in lengths]
    elif not others and isinstance(value, int):
        others = [0, 1, value // 2, value * 2, _LARGEST]
    return (replace(schedule, **{name: other}) for other in dict.fromkeys(others) if other != value)


def following(turned: str, schedule: Schedule) -> Iterator[Schedule]:
    """With one other knob moved, in case the two go together. A `cut` changes how many sides a tile has."""
    if turned != "blocks":
        blocks = tuple(block or _USUAL_BLOCK for block in schedule.blocks)
        narrow = tuple(min(block, _USUAL_BLOCK) for block in blocks)
        yield replace(schedule, blocks=(narrow[0] // 2 or 1, *narrow))
        yield replace(schedule, blocks=(math.prod(blocks[:2]), *blocks[2:]))
    others = (field for field in fields(Schedule) if field.name != turned and field.default is not MISSING)
    yield from (replace(schedule, **{field.name: field.default}) for field in others)  # type: ignore[arg-type]
