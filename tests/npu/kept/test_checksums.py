import pytest
import torch

from npu.backends.accelerator import Accelerator
from npu.backends.reference import ReferenceBackend
from npu.kept import checksums
from npu.kept.checksums import BlockChecksums
from npu.kept.memory import Memory
from tests.npu.launches import Launches

BACKENDS = {
    "host": lambda: ReferenceBackend(len),
    "card": lambda: Accelerator(torch.device("cpu"), "bfloat16", len),
}


def committed(kind, blocks=4, values=48):
    pages = torch.randn(3, blocks, values, generator=torch.Generator().manual_seed(0)).bfloat16()
    sums = BlockChecksums("kv", pages.split(2), BACKENDS[kind](), Memory())
    sums.commit(tags := {block: block + 1 for block in range(blocks)})
    return pages, sums, tags


@pytest.mark.parametrize("kind", BACKENDS)
def test_any_flipped_bit_swap_or_other_tag_fails_its_block_alone(kind, monkeypatch):
    monkeypatch.setattr(checksums, "_PASS_BYTES", 400)  # two blocks a pass
    pages, sums, tags = committed(kind)
    words = pages.view(torch.int16)
    assert sums.damaged(tags) == []
    assert sums.damaged(tags | {1: 7}) == [1]
    for layer in range(3):
        for at in range(48):
            words[layer, 2, at] ^= (bit := 1 << at % 15)
            assert sums.damaged(tags) == [2]
            words[layer, 2, at] ^= bit
    words[0, 3, [0, 17]] = words[0, 3, [17, 0]]
    words[[0, 2], 0] = words[[2, 0], 0]
    assert sums.damaged(tags) == [0, 3]


def test_a_cards_commit_launches_as_much_for_256_blocks_as_for_one():
    _, sums, tags = committed("card", blocks=256)
    with Launches() as one:
        sums.commit({0: 1})
    with Launches() as many:
        sums.commit(tags)
    assert one.count == many.count <= 40


def test_a_block_whose_commit_found_no_memory_is_not_called_damaged(monkeypatch):
    pages, sums, tags = committed("card")
    pages[:, 1] = 0
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(torch, "cat", lambda *_, **__: (_ for _ in ()).throw(MemoryError()))
        sums.commit({1: 2})
    assert sums.damaged(tags) == []
