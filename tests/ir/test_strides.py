"""Density and reach, against the addresses that a tensor's elements really have."""

import itertools

from compiler_lab.ir.strides import is_dense, reach


def test_density_and_reach_agree_with_the_addresses():
    for shape in itertools.product((1, 2, 3), repeat=3):
        for strides in itertools.product((0, 1, 2, 3, 6), repeat=3):
            indices = itertools.product(*map(range, shape))
            addresses = sorted(sum(i * step for i, step in zip(index, strides, strict=True)) for index in indices)
            assert reach(shape, strides) == addresses[-1] + 1
            assert is_dense(shape, strides) == (addresses == list(range(len(addresses))))
    assert is_dense((0, 3), (7, 2)) and not is_dense((2, 3), (1, 2), innermost_first=(1, 0))
