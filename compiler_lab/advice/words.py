"""The sentence for each finding: its cause, then its remedy. It quotes no name and no string of the program's."""

from __future__ import annotations

from compiler_lab.advice.facts import Cause, Finding
from compiler_lab.report.document import Document
from compiler_lab.report.verdict import duration

# By cause and detail.
_SENTENCES: dict[tuple[Cause, str], str] = {
    ("float64", ""): "float64 comes in here, and work that takes {spent} runs in it. Use float32.",
    **{
        ("autocast", dtype): "Matrix multiplications and convolutions take {spent} in float32. "
        f"Run the model under `torch.autocast` with {dtype}."
        for dtype in ("bfloat16", "float16")
    },
    ("tf32", ""): "Matrix multiplications take {spent} at float32's full precision. "
    'Set `torch.backends.cuda.matmul.fp32_precision = "tf32"`.',
    ("loop", ""): "This Python loop does {count:,} small, independent pieces of work one after another. "
    "Do them all at once, along a dimension of one tensor.",
    ("loop", "part"): "This is done in each of a loop's {count:,} turns, and needs nothing from an earlier one. "
    "Do it for them all at once, before the loop.",
    ("small-batch", ""): "With a batch of {count}, the time goes on reading the weights. "
    "Give the model more rows a call.",
    ("wait", ""): "Reading a tensor's values here takes {spent}. Keep them in a tensor, and read them less often.",
    ("wait", "turns"): "This reads a tensor's value in each of a loop's {count:,} turns. Compute them all in one "
    "tensor, and read it once.",
    ("wait", "break"): "Python waits for a tensor's value here, which breaks the graph and takes {spent}. {hint}",
    ("break", "break"): "A graph break here takes {spent}. {reason} {hint}",
    ("mask", ""): "Selecting by a mask takes {spent}, since the size depends on the data. "
    "Keep the shape, with `torch.where` or `masked_fill`.",
    ("copy", ""): "A tensor is built from other data in every step, which takes {spent}. "
    "Convert it once, before the loop.",
    ("copy", "list"): "A tensor is built from a list here, so every call checks {count:,} Python values, which takes "
    "{spent}. Convert it once, outside the compiled code.",
    ("copy", "break"): "A tensor is built from other data here, which breaks the graph and takes {spent}. {hint}",
    ("copy", "gpu"): "A copy to the device in every step takes {spent}. Copy it once before the loop, or else from "
    "pinned memory with `non_blocking=True`.",
    ("loader", ""): "The loop waits {spent} for each batch, mostly at this line. Prepare the data beforehand, or load "
    "it in a `DataLoader`'s workers.",
    ("python", ""): "Plain Python takes {spent} here. Do it with tensor operations, or once before the loop.",
    ("eager", ""): "Tensor work here runs eagerly, and takes {spent}. Move it into the compiled code.",
    ("eager", "break"): "Tensor work here breaks the graph, runs eagerly and takes {spent}. {reason} {hint}",
    ("eager", "optimizer"): "The optimizer's step runs eagerly, and takes {spent}. Use `fused=True`, or call "
    "it from the compiled code.",
    ("eager", "graph"): "This graph could not be compiled, so it runs eagerly and takes {spent}. Details says why.",
    ("recompile", ""): "This was compiled again {count} times, which comes to {spent} a step. {changed}. {remedy}",
    ("unused-gradients", ""): "This records for a backward that did not run. Unless one follows, put it under "
    "`torch.no_grad()`.",
    ("unused-weight-gradients", ""): "{count} weights, such as those used here, get gradients and are never updated. "
    "Call `requires_grad_(False)` on them.",
    ("repeated-work", ""): "This gives the same result in every call, and takes {spent}. Compute it once, and keep it.",
    ("repeated-work", "library"): "The model spends {spent} on what depends only on its weights. "
    'Compile it with `options={{"freeze": True}}`.',
    **{
        ("costly-call", detail): f"`{{operation}}` takes {{spent}}. {remedy}"
        for detail, remedy in {
            "": "That is far above what its data needs. Call it less often, on less, or find a cheaper operation.",
            "solve": "The inverse is only multiplied by, so use `torch.linalg.solve`.",
            "lstsq": "The result is only multiplied by, so use `torch.linalg.lstsq`.",
            "scale": "Multiply by the vector itself, and not by a diagonal matrix.",
            "lookup": "Index the matrix, or use `F.embedding`, and do not multiply by a one-hot matrix.",
            "topk": "Only a few of the sorted values are used, so use `topk`.",
            "values": "The vectors are not used, so use `svdvals`, `eigvalsh` or `eigvals` of `torch.linalg`.",
            "diagonal": "Only the diagonal of the product is used, so multiply the elements and sum them.",
            "order": "Multiply in the other order, `a @ (b @ c)`, which is far less work.",
            "list": "It copies all that it has gathered in each turn. Collect a list, and join it once.",
        }.items()
    },
    ("costly-call", "product"): "Broadcasting goes over every pair of rows here, which takes {spent}. "
    "Use a matrix multiplication, or `torch.cdist` for distances.",
    ("costly-call", "attention"): "Attention is written out here, so all its scores go through memory, which takes "
    "{spent}. Use `F.scaled_dot_product_attention`.",
}


def sentence(finding: Finding, document: Document) -> str:
    words = {"spent": duration(finding.spent), "count": finding.count, "operation": finding.operation}
    if finding.detail == "break":
        stop = document.breaks[finding.index]
        words |= {"reason": stop.reason, "hint": stop.hint}
    if finding.cause == "recompile":
        recompile = document.recompiles[finding.index]
        words |= {"changed": recompile.cause, "remedy": recompile.remedy}
    return _SENTENCES[finding.cause, finding.detail].format(**words)
