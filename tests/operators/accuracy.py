"""The one rule by which the tests compare numbers with eager's.

Errors are distances from the same program run in float64.

1. Our error is at most twice eager's, plus a floor: both over the whole tensor, and at its worst element.
2. A value is NaN or infinite only where eager's or float64's is the same, and finite only where one of theirs is.
3. An element too small to count in the first rule is not lost: if eager has it right, we have it roughly right.

The floor is `FLOORS` of the tensor's size. Among a few elements eager may be exact by luck, so each tensor is also
allowed, once, four floors of its largest element, and `_CANCELLED` of `scale`, which is the size of the terms that
may have cancelled in it. A test of tiny numbers passes `scale=0`.
"""

import torch

# Half a unit in the last place for 16 bits, which are computed in float32, and four units for float32.
# A float64 result has no wider run to show eager's error, so its floor has to cover that too.
FLOORS = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-21, torch.float64: 2**-40}
_CANCELLED = 16  # Floors of the dtype in which sums are taken.
_TOO_SMALL_TO_COUNT = 2**-24  # Of the largest element.


def inaccuracy(got, want, truth, floor=None, scale=1.0):
    """How `got` breaks the rule, in words that go on from its name, or None. `truth()` is called only if needed."""
    dtype = want.dtype.to_real() if want.is_complex() else want.dtype
    got, want = _flat(got), _flat(want)
    if _same(got, want).all():
        return None
    if dtype not in FLOORS or floor == 0:
        return _first(~_same(got, want), "differs", got, want, want)
    floor = FLOORS[dtype] if floor is None else floor
    cancelled = _CANCELLED * FLOORS[torch.promote_types(dtype, torch.float32)] * scale
    if truth is None:  # Nothing then shows which of eager's small numbers are only rounding.
        return _fault(got, want, want, dtype, floor, cancelled, small=False)
    if _fault(got, want, want, dtype, floor, cancelled) is None:  # It is within the floor of eager itself.
        return None
    return _fault(got, want, _flat(truth()), dtype, floor, cancelled)


def _fault(got, want, truth, dtype, floor, cancelled, small=True):
    limits = torch.finfo(dtype)
    rounded = truth.to(dtype).double()
    is_float64s = _same(got, rounded) | (got.isfinite() & rounded.isfinite())
    overflows = got.isinf() & ~want.isfinite() & truth.isfinite()  # As eager did. The order of a sum decides the sign.
    wrong = ~(_same(got, want) | (got.isfinite() & want.isfinite()) | is_float64s | overflows)
    if wrong.any():
        return _first(wrong, "differs in being finite", got, want, truth)
    truth = truth.where(truth.isfinite(), want)  # Eager's value is then the only guide.
    counted = got.isfinite() & truth.isfinite()
    ours = (got - truth).abs().where(counted, 0)
    ours = (ours - limits.tiny * limits.eps).clamp(min=0)  # The smallest numbers are this far apart.
    eagers, size = (want - truth).abs().where(counted & want.isfinite(), 0), truth.abs().where(counted, 0)
    luck = 4 * floor * size.max() + cancelled
    for name, norm in (("at its worst", torch.max), ("in all", _norm)):
        if norm(ours) > 2 * norm(eagers) + floor * norm(size) + luck:
            errors = f"errs by {norm(ours):.3g} {name}, and eager by {norm(eagers):.3g}"
            return _first(ours == ours.max(), errors, got, want, truth)
    is_small = (size >= limits.tiny) & ((size <= _TOO_SMALL_TO_COUNT * size.max()) | (size.max() <= 4 * cancelled))
    lost = is_small & want.isfinite() & (eagers <= 2 * floor * size) & (ours > size / 2)
    return _first(lost, "loses a small number", got, want, truth) if small and lost.any() else None


def _norm(x):
    """Squares of float64 values may overflow or underflow."""
    return (x / x.max()).norm() * x.max() if x.max() > 0 else x.max()


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _flat(x):
    x = x.detach().to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return (x.double() if x.is_floating_point() else x).flatten()


def _first(wrong, words, got, want, truth):
    at = int(wrong.nonzero()[0])
    return f"{words}: element {at} is {got[at].item()}, eager's {want[at].item()}, float64's {truth[at].item()}"
