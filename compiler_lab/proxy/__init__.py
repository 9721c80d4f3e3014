"""Tensors without values: they know their shape, strides, dtype and device exactly as eager would give them.

mode = ProxyMode(SizeEnv())
x = mode.from_real(torch.ones(8, 4), "x", dynamic_dims=[0])
with mode:
    (x @ x.t()).shape    # torch.Size([s0, s0])
"""

from compiler_lab.proxy.mode import ProxyMode
from compiler_lab.proxy.tensor import DataDependent, NoMetadata, Proxy

__all__ = ["DataDependent", "NoMetadata", "Proxy", "ProxyMode"]
