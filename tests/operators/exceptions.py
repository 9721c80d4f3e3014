"""The OpInfo entries whose values are not compared with eager's, and why."""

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
