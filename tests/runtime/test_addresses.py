"""The C and the Python that find where tensors lie must agree."""

from array import array

import pytest
import torch

from compiler_lab.runtime import addresses


@pytest.fixture(params=[4, 40], ids=["python", "c"])
def values(request):
    assert addresses._load()
    return (3, None, *(torch.nn.Parameter(torch.ones(3)) for _ in range(request.param)), torch.ones(9).double()[5:])


def test_addresses_and_which_have_changed(values):
    positions = list(range(2, len(values)))
    before = addresses.of(values, positions)
    assert list(array("Q", before)) == [x.data_ptr() for x in values[2:]]
    values[3].data = values[3].data.clone()
    assert addresses.changed(positions, before, addresses.of(values, positions)) == {3}


def test_views_of_one_storage_may_share_memory(values):
    assert not addresses.may_share_memory(values)
    for view in (values[2], values[2][1:], values[-1][2:].view(torch.int16)):
        assert addresses.may_share_memory((*values, view))
