"""A tied model holds its embedding table once: as the packed head."""

import pytest
import torch

from npu.backends.base import Linear
from npu.weights.store import Lazy
from tests.npu.backends.cpu.builds import DTYPES
from tests.npu.backends.cpu.builds import native as native


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_embeddings_are_read_out_of_the_head(native, dtype, stored):
    backend, table = native(dtype), torch.randn(101, 72).to(getattr(torch, stored))
    look_up, head = backend.tie(Lazy("table", lambda: table), *table.shape)
    backend.prepare(Linear((head,)))
    assert len(list(backend.store)) == 1

    for rows in (torch.tensor([100], dtype=torch.int32), torch.randperm(101).repeat(2)):
        look_up(rows, out := torch.empty(len(rows), 72))
        # Only fixed point changes a weight, and then only one that is far below its row's others.
        error = 2**-11 if dtype == stored == "bfloat16" else 0
        torch.testing.assert_close(out, table[rows].float(), rtol=0, atol=error)
