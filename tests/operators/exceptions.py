"""The OpInfo entries whose values are not compared with eager's, and why."""

import re
from typing import NamedTuple

_RANDOM = (
    *("rand", "normal", "uniform", "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial"),
    *("svd_lowrank", "pca_lowrank", "nn.functional.rrelu", "nn.functional.fractional"),
)
_UNWRITTEN = ("empty", "new_empty", "resize")

# An entry and a kind of inputs -> why some sample differs from eager.
EXCEPTIONS = {
    ("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu", kind): "Eager's kernel assumes a last stride of 1."
    for kind in ("strided", "channels-last")
}


def is_undetermined(name, sample):
    """Whether the result is random, or is memory that nothing has written. Only shapes and dtypes are compared then."""
    if name == "nn.functional.multi_head_attention_forward":
        return sample.args[9] > 0
    return name.startswith(_RANDOM + _UNWRITTEN) or "dropout" in name or bool(sample.kwargs.get("dropout_p"))


class Excuse(NamedTuple):
    """Entries that differ from eager under some of the fills in `extremes.py`. Both are regular expressions."""

    entries: str
    fills: str
    reason: str
    gradients: bool = False  # Whether it is only their gradients that differ.
    interpreted: bool = False  # Whether they differ only where Triton's interpreter stands in for a GPU.


_NORMS = r".*(layer|group|batch|instance)_norm"
_HUGE = r"times 1e(18|20|30|100)|every magnitude|all alike|masked by -(3|1e\+150)"
_INFINITE = r"inf"
EXCUSES = (
    Excuse(_NORMS, _HUGE, "A variance, or a product with the mean, overflows, and eager's result is meaningless too."),
    Excuse(
        f"{_NORMS}|(var|std)_mean", _INFINITE, "One is NaN where the other is infinite, by the order of their steps."
    ),
    Excuse(
        r".*cross|_softmax_backward_data|.*embedding_bag|.*hinge_embedding_loss|.*\.conv2d",
        _HUGE,
        "Both overflow, one to NaN and the other to infinity.",
    ),
    Excuse(
        r".*conv_transpose.d",
        r"times 1e(3|18|20|30)$|every magnitude|masked by -(3|1e\+04)",
        "The CPU's library gets the layout that suits a GPU. It then sums in another order, and other sums overflow.",
        interpreted=True,
    ),
    Excuse(r".*linear_cross_entropy", r"far from zero", "Its one number is a difference of huge, rounded logits."),
    Excuse(r"masked.(var|std)", r"all alike", "PyTorch writes these as sums, whose rounding is then squared."),
    Excuse(r".*soft_margin_loss", r"times|every|inf|masked", "Eager's exponential overflows to NaN.", gradients=True),
    Excuse(r".*grid_sample.*", r"NaN in float 1|inf|every magnitude", "Eager's kernels disagree on such a point."),
    Excuse(r".*_aa|.*interpolate", _INFINITE, "Eager multiplies a pixel outside the filter by 0, which gives NaN."),
    Excuse(r"char|short|byte", r"times|every|alike|masked", "C leaves a cast of a float that does not fit undefined."),
    Excuse(r".*max_unpool.*", r"", "The samples write twice to one place, and either write may win."),
    Excuse(
        r"true_divide|div",
        r"masked by -3",
        "Huge terms of a sum cancel, and in another order they first absorb the small ones.",
        gradients=True,
    ),
    Excuse(r".*\.conv1d", r"in float -1", "Only some of PyTorch's kernels multiply the padding.", gradients=True),
    Excuse(r".*quantile", r"alike|zeros|masked", "A tie may go to either element.", gradients=True),
    Excuse(r"fmod|remainder|__rmod__", r"every magnitude|masked", "Eager gives NaN where the quotient overflows."),
    Excuse(r".*(var|std).*", r"all alike|masked by -3", "Eager's formula subtracts a rounded mean.", gradients=True),
    Excuse(
        r".*prod",
        rf"NaN|{_INFINITE}|every magnitude",
        "Eager divides the product by each factor, and its formula for traced tensors multiplies the others.",
        gradients=True,
    ),
    Excuse(
        r".*(hardswish|hardtanh|relu6|shrink)", r"NaN", "Eager's vector loop and its tail disagree.", gradients=True
    ),
    Excuse(
        r".*log_ndtr|log_softmax",
        r"times|every|all ",
        "Eager's formula cancels, and leaves only rounding.",
        gradients=True,
    ),
)


def is_excused(entry, fill, differentiated, interpreted=False):
    apply = (x for x in EXCUSES if differentiated >= x.gradients and interpreted >= x.interpreted)
    return any(re.fullmatch(x.entries, entry) and re.search(x.fills, fill) for x in apply)
