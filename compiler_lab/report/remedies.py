"""A recompile in words: the cause and the remedy of each thing that changed."""

from __future__ import annotations

from compiler_lab.capture import history
from compiler_lab.report.document import Change, Recompile

_FEW = "Each compiles once and is kept, so a few need no change."
_CAUSES: dict[history.ChangeKind, tuple[str, str]] = {
    "size": ("A tensor's shape changed", ""),
    "number": ("A Python number changed", ""),
    "rank": (
        "A tensor's number of dimensions changed",
        f"No graph serves two numbers of dimensions. {_FEW} Otherwise reshape the input before the call.",
    ),
    "dtype": (
        "A tensor's dtype or device changed",
        "Convert the inputs before the call, so that they always arrive alike.",
    ),
    "layout": (
        "A tensor's layout changed",
        "Call .contiguous() on the input first, so that its strides are always the same.",
    ),
    "gradient": (
        "A tensor's need of a gradient changed",
        f"Code with a backward differs from code without. {_FEW}",
    ),
    "mode": (
        "The gradient or autocast state changed",
        "Call it under the same torch.no_grad() and autocast settings each time, or accept one compile for each.",
    ),
    "setting": ("One of PyTorch's settings changed", "Choose the setting once, before the first call."),
    "training": (
        "A module switched between train() and eval()",
        "Each mode compiles once, and both are kept. Nothing needs to change.",
    ),
    "weights": ("A weight that was frozen changed", "Leave `freeze` off for as long as the weights change."),
    "value": (
        "A Python value changed",
        f"The code is compiled for each value that it depends on. {_FEW} If there are many, move its use outside.",
    ),
    "container": (
        "A container's length or keys changed",
        "Keep its length and keys the same in every call, or move the code that reads it outside.",
    ),
    "attribute": (
        "An attribute or a global came or went",
        "Give it its first value before the first call.",
    ),
    "type": ("A value's type changed", f"The code is compiled for each type that it meets. {_FEW}"),
    "code": (
        "A function or a class was replaced",
        "New code has to be compiled. If it is the same code, define it once, outside the loop or cell that calls it.",
    ),
    "identity": (
        "Another object took the place of one",
        f"The code depends on which objects these are, or on which of them are the same one. {_FEW}",
    ),
    "hooks": ("A module's hooks changed", "Register hooks before the first call, and leave them in place."),
    "unknown": ("A guard failed", "The guard shows what changed. Keep that the same in every call."),
}
_TRY_DYNAMIC = "with dynamic=True (--dynamic), or call lab.mark_dynamic(tensor, dim)"
_SIZES = {
    "any": "The new graph takes this size as a variable, so other sizes will reuse it.",
    "option": "dynamic=False compiles each size by itself. Leave it out, or pad the inputs to a few sizes.",
    "weight's": f"A parameter's sizes are compiled in. {_FEW}",
    "small": "A size of 0 or 1 always gets a graph of its own, as it broadcasts differently. That happens just once.",
    "program": "The code branches or loops on this size, or needs it as a constant. Pad the inputs to a few sizes.",
}
_NUMBERS = {
    "any": "The new code takes this number as a variable, so other values will reuse it.",
    "program": f"A branch or an operation needs to know this number when it is compiled. {_FEW} "
    "If there are many, move its use outside.",
    "": f"The code was compiled for one value of it. {_FEW} If it is only used in arithmetic, pass it as a tensor.",
}


def in_words(recompile: history.Recompile, filename: str) -> Recompile:
    changes = [
        Change(change.kind, change.reason, _CAUSES[change.kind][0], _remedy(change, recompile.dynamic))
        for change in recompile.changes or [history.Change("unknown", recompile.reason)]
    ]
    first, *others = dict.fromkeys(change.cause for change in changes)
    cause = ", and ".join([first, *(other[0].lower() + other[1:] for other in others)])
    remedy = " ".join(dict.fromkeys(change.remedy for change in changes))
    return Recompile(recompile.function, filename, recompile.line, recompile.reason, cause, remedy, changes)


def _remedy(change: history.Change, dynamic: bool | None) -> str:
    if change.kind == "number":
        return _NUMBERS[change.outlook]
    if change.kind != "size":
        return _CAUSES[change.kind][1]
    if dynamic is None and change.outlook == "any":
        return f"{_SIZES['any']} To save this second compile, compile {_TRY_DYNAMIC}."
    if dynamic is None and not change.outlook:
        return f"If one graph can serve all sizes, it does so from the start when you compile {_TRY_DYNAMIC}."
    return _SIZES[change.outlook or ("program" if dynamic else "option")]
