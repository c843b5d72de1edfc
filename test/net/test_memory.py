"""A buffer is reused only when nobody can still read it."""

import pytest

from torchrl_vllm.net.memory import Recycler

SIZE = 1 << 20


@pytest.mark.parametrize("size", [SIZE, SIZE - 8])
def test_a_buffer_comes_back_after_its_last_view_is_gone(size):
    recycler = Recycler()
    address = recycler.take(SIZE).data_ptr()
    view = recycler.take(size)[:4]
    other = recycler.take(size)
    assert view.data_ptr() == address != other.data_ptr()
    del view
    again = recycler.take(size)
    assert (again.data_ptr(), len(again)) == (address, size)


def test_a_buffer_that_went_to_shared_memory_never_comes_back():
    recycler = Recycler()
    recycler.take(SIZE).share_memory_()
    assert not recycler.take(SIZE).is_shared()
