"""Runs any program in float64, to give the answer against which rounding errors are measured."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


def in_float64(fn, *args, **kwargs):
    """What `fn` returns if every float in it is a float64: its arguments, the weights it reads and its casts.

    Writes and gradients go to wide copies, so the program's own tensors are left as they were.
    """
    mode, default = _Widening(), torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with mode:
            result = fn(*args, **kwargs)
    finally:
        torch.set_default_dtype(default)
    return pytree.tree_map_only(torch.Tensor, mode.widened, result)


class _Widening(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.copies, self.memories = {}, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = pytree.tree_map(self.widened, (args, kwargs or {}), is_leaf=lambda x: isinstance(x, torch.Size))
        return (torch.Tensor.double if function in _CASTS else function)(*args, **kwargs)

    def widened(self, x):
        if isinstance(x, torch.dtype):
            return torch.float64 if x in _NARROW else x
        if not isinstance(x, torch.Tensor) or x.dtype not in _NARROW:
            return x
        if x not in self.copies:
            self.copies[x] = self._copy(x)
        return self.copies[x]

    def _copy(self, x):
        """Tensors that shared memory still do."""
        if x.layout != torch.strided:
            return x.double()
        key = (x.untyped_storage(), x.dtype)
        if key not in self.memories:
            self.memories[key] = torch.empty(0, dtype=x.dtype, device=x.device).set_(key[0]).double()
        copy = self.memories[key].as_strided(x.shape, x.stride(), x.storage_offset())
        return copy.detach().requires_grad_(x.requires_grad)
