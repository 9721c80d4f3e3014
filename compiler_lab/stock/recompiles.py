"""Dynamo's account of a recompile as a typed change. It offers only text, and only for the first guard that failed."""

from __future__ import annotations

import re

from torch._dynamo import config

from compiler_lab.capture.history import Change, ChangeKind

_TENSOR = r"tensor '.*' "
_SUBJECT = r"""(?:[\w.]|\[(?:'[^']*'|"[^"]*"|\d+)\])+"""
_FORMS: tuple[tuple[str, ChangeKind], ...] = (  # Each is the form of a whole message, so no variable's name can match.
    (rf"{_TENSOR}size mismatch at index \d+\. .*", "size"),
    (rf"{_TENSOR}rank mismatch\. .*", "rank"),
    (rf"{_TENSOR}stride mismatch at index \d+\. .*", "layout"),
    (rf"{_TENSOR}(dtype|Tensor device index) mismatch\. .*", "dtype"),
    (rf"{_TENSOR}dispatch key set mismatch\. .*(Autocast|InplaceOrView).*", "mode"),
    (rf"{_TENSOR}dispatch key set mismatch\. .*", "dtype"),
    (rf"{_TENSOR}requires_grad mismatch\. .*", "gradient"),
    (r"GLOBAL_STATE changed: .*(grad_mode|autocast).*", "mode"),
    (r"GLOBAL_STATE changed: .*", "setting"),
    (r"expected type of .*|___check_type_id\(.*|.* is (not )?None", "type"),
    (r"(len\(.*\) [!=]= \d+|.*dict\.keys\(.*|KeyError on .*|.*___dict_contains\(.*)", "container"),
    (r"Duplicate tensors? found.*|.* is (not )?" + _SUBJECT + r"\]", "identity"),
    (rf"{_SUBJECT}\.training == (True|False)|___check_obj_id\({_SUBJECT}\.training,.*", "training"),
    (rf"{_SUBJECT} == (b?['\"].*|True|False)", "value"),
    (r"___check_obj_id\(.*__code__,.*|___check_(obj_id|closure)\(.*type=<class '.*(function|code).*", "code"),
    (r"___check_obj_id\(.*", "identity"),
    (r".*\.size\(\)\[\d+\].*", "size"),
    (r".*\.stride\(\)\[\d+\].*", "layout"),
    (rf"{_SUBJECT} [<>=!]=? -?[\d(].*|-?\d+ <=? {_SUBJECT}.*|___as_tensor\(.*", "number"),
)


def read_change(reason: str) -> Change:
    kind: ChangeKind = next((kind for form, kind in _FORMS if re.fullmatch(form, reason)), "unknown")
    return Change(kind, re.sub(r"^tensor '(.*'.*)' ", r"tensor \1 ", reason))  # Quotation marks cannot be nested.


def current_dynamic() -> bool | None:
    """`torch.compile` turns its `dynamic` into these two settings while it runs."""
    return True if not config.assume_static_by_default else None if config.automatic_dynamic_shapes else False
